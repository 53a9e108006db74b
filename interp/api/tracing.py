"""`interp.prompts`, `interp.task` and `interp.trace`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import torch

from interp.analyzers import Analyzer, Result
from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.budgeted import within_budget
from interp.analyzers.base.parallel import ParallelMap, can_spread
from interp.analyzers.base.registry import analyzer_names, find_analyzer, name_of
from interp.analyzers.base.resuming import Resumable, is_resuming
from interp.analyzers.base.settings import configure, defaults
from interp.engine import Model, Prompt, Score, load, preferring_float32
from interp.engine.prompts.prompt import names_a_file
from interp.errors import InterpError, warn
from interp.inputs.folders import SUFFIXES
from interp.inputs.prompt_files import read_prompts, with_spaces
from interp.inputs.tasks import TASKS, find_task
from interp.interop.ray_pool import check_workers, spreading


def prompts(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    score: Score | None = None,
    verbatim: bool = False,
    add_spaces: bool = False,
) -> list[Prompt]:
    """`interp.prompts("pairs.csv")` reads the columns `text`, `answer`, `contrast` and `corrupt`.

    The source is a file, a DataFrame, a `Dataset`, a list of dicts, or a folder of images or audio.
    `columns={"text": "sentence"}` says which column is which. `score` and `verbatim` are set on every prompt.
    `add_spaces` puts a space before each answer and contrast that has none.
    """
    read = [replace(prompt, score=score, verbatim=verbatim) for prompt in read_prompts(source, columns)]
    return list(map(with_spaces, read)) if add_spaces else read


def task(model: Any, name: str, *, n: int = 32, seed: int = 0, **options: Any) -> list[Prompt]:
    """`interp.task(model, "ioi", n=64, corruption="flip")` draws different prompts of a built-in task.

    Each has an answer, a contrast, spans, and a corrupt text that lines up with it under this model's
    tokenizer. `interp list` shows the tasks and their options.
    """
    if isinstance(model, str) and model in TASKS:
        raise InterpError(f"The model comes first: interp.task(model, {model!r}).")
    return configure(find_task(name), name, {"n": n, "seed": seed, **options}).prompts(load(model))


def trace(
    model: Any,
    prompts: Any,
    analyzer: str | Analyzer | None = None,
    *,
    score: Score | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Result:
    """`interp.trace(model, prompt, "acc", seeding="prob")` runs an analyzer, given by name or as an object.

    By default that is "acc" for prompts with a contrast, and "graph" for those without.
    `model` is anything that `load` takes. `score` is set on every prompt, and `workers` spreads the prompts over a
    local Ray or the cluster at the address `ray`. Further keywords are the analyzer's settings.

    To start with: "graph", "acc", "lens", "attribution", "activation-patching", "path-patching" and "eap".
    `interp list`, in a terminal, shows all the analyzers with their settings.
    """
    if isinstance(prompts, Model) or (isinstance(prompts, str) and _in_place_of_prompts(prompts, analyzer)):
        raise InterpError(
            "The order is interp.trace(model, prompts, analyzer). To trace a word that is also an analyzer's name, "
            "give it as an `interp.Prompt`."
        )
    if names_a_file(prompts):
        raise InterpError(f"{prompts!r} would be traced as text. To read it, use interp.prompts({prompts!r}).")
    if analyzer is None:
        model = load(model)
        prompts = _read(model, prompts)
        analyzer = default_analyzer(prompts, settings)
    chosen = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    name = analyzer if isinstance(analyzer, str) else name_of(chosen)
    check_traces(chosen, name)
    for key, value in {"score": score, "workers": workers, "ray": ray}.items():
        if value is not None and key in defaults(chosen):
            raise InterpError(f"`{key}` is an argument of `trace` and a setting of {name}. Set it on the analyzer.")
    for key in sorted(settings.keys() & {"answer", "contrast", "corrupt", "spans"} - defaults(chosen).keys()):
        raise InterpError(f"`{key}` belongs to a prompt: give `trace` an interp.Prompt(text, {key}=...).")
    for key in sorted(settings.keys() & {"columns", "add_spaces"} - defaults(chosen).keys()):
        raise InterpError(
            f"`{key}` says how to read a file or a table: give `trace` interp.prompts(source, {key}=...)."
        )
    check_workers(workers, ray)
    configured = configure(chosen, name, settings)

    handle: Model = load(model)
    given = _read(handle, prompts)
    given = given if score is None else [replace(prompt, score=score) for prompt in given]
    with spreading(handle, workers, ray) as spread:
        result = run_analyzer(configured, name, handle, given, spread)
    return replace(result, analyzer=name) if isinstance(analyzer, str) else result


def default_analyzer(prompts: Sequence[Prompt], settings: Iterable[str]) -> str:
    """ACC++ where there is a contrast to start from, or where settings are given that only it has."""
    own = defaults(find_analyzer("acc")).keys() - defaults(find_analyzer("graph")).keys()
    asked = any(key in own or key.startswith("acc.") for key in settings)
    return "acc" if asked or any(prompt.contrast is not None for prompt in prompts) else "graph"


def check_traces(analyzer: Any, name: str) -> None:
    if callable(getattr(analyzer, "run", None)):
        return
    if isinstance(analyzer, Artifact):
        raise InterpError(f"This {analyzer.analyzer} artifact cannot trace, or its plug-in is not installed.")
    if callable(getattr(analyzer, "fit", None)):
        raise InterpError(
            f"{name} must be fitted first: `interp fit {name} --data FILE --out {name}/`, then `--with ./{name}`. "
            "In Python, give `trace` what `interp.fit` returns."
        )
    raise InterpError(f"{name} cannot trace: an analyzer has a method `run(model, prompts)`.")


def run_analyzer(analyzer: Any, name: str, model: Model, prompts: list[Prompt], spread: ParallelMap) -> Result:
    if spread is not map and not can_spread(analyzer):
        warn(f"{name} cannot be spread over workers (its `run` takes no `spread`), so it runs in this process.")
    spreads = can_spread(analyzer) and (spread is not map or is_resuming())
    options = {"spread": Resumable(spread)} if spreads else {}
    with preferring_float32(), torch.autocast(model.device.type, enabled=False) if model.in_float32 else nullcontext():
        result = within_budget(lambda: analyzer.run(model, prompts, **options), model)
    if not isinstance(result, Result):
        raise InterpError(
            f"{name}.run returned a {type(result).__name__}. End it with "
            "`return interp.Result.of(self, model, prompts, ...)`."
        )
    return result


def _in_place_of_prompts(word: str, analyzer: Any) -> bool:
    """As in `trace(model, "lens")` and `trace(model, "lens", prompts)`."""
    if not isinstance(analyzer, str | None):
        return isinstance(analyzer, list | tuple | Prompt)
    names = analyzer_names()
    return word in names and analyzer not in names


def _read(model: Model, prompts: Any) -> list[Prompt]:
    return read_prompts(prompts) if _is_table(prompts, model) else model.prompts(prompts)


def _is_table(source: Any, model: Model) -> bool:
    if isinstance(source, os.PathLike):
        return not os.fspath(source).lower().endswith(SUFFIXES.get(model.modality, ()))
    if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping) and "role" not in source[0]:
        return not source[0].keys() <= {field.name for field in fields(Prompt)}
    return hasattr(source, "columns") or hasattr(source, "column_names")
