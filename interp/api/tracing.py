"""`interp.prompts`, `interp.task` and `interp.trace`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from interp.analyzers import Analyzer, Result
from interp.analyzers.artifact import Artifact
from interp.analyzers.registry import find_analyzer
from interp.analyzers.settings import configure, defaults
from interp.analyzers.spreading import Spread, can_spread
from interp.engine import Model, Prompt, Score, load
from interp.errors import InterpError, warn
from interp.inputs import find_task, names_a_file, read_prompts
from interp.inputs.folders import SUFFIXES
from interp.interop.ray_pool import check_workers, spreading


def prompts(
    source: Any, *, columns: Mapping[str, str] | None = None, score: Score | None = None, verbatim: bool = False
) -> list[Prompt]:
    """`interp.prompts("pairs.csv")` reads the columns `text`, `answer`, `contrast` and `corrupt`.

    The source is a file, a DataFrame, a `Dataset`, a list of dicts, or a folder of images or audio.
    `columns={"text": "sentence"}` says which column is which. `score` and `verbatim` are set on every prompt.
    """
    return [replace(prompt, score=score, verbatim=verbatim) for prompt in read_prompts(source, columns)]


def task(name: str, model: Any, n: int = 32, seed: int = 0, **options: Any) -> list[Prompt]:
    """`interp.task("ioi", model, n=64, corruption="flip")` draws different prompts of a built-in task.

    Each has an answer, a contrast, spans, and a corrupt text that lines up with it under this model's
    tokenizer. `interp list` shows the tasks and their options.
    """
    return configure(find_task(name), name, {"n": n, "seed": seed, **options}).prompts(load(model))


def trace(model: Any, prompts: Any, analyzer: str | Analyzer = "acc", **settings: Any) -> Result:
    """`interp.trace(model, prompt, "acc", seeding="prob")` runs an analyzer, given by name or as an object.

    `model` is anything that `load` takes. Further keywords are the analyzer's settings; `score`, which is set on
    every prompt; and `workers`, which spreads the prompts over a local Ray or the cluster at the address `ray`.
    """
    chosen = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    name = analyzer if isinstance(analyzer, str) else getattr(chosen, "name", type(chosen).__name__)
    check_traces(chosen, name)
    score, workers, ray = (
        None if key in defaults(chosen) else settings.pop(key, None) for key in ("score", "workers", "ray")
    )
    check_workers(workers, ray)
    configured = configure(chosen, name, settings)

    if names_a_file(prompts):
        raise InterpError(f"{prompts!r} would be traced as text. To read it, use interp.prompts({prompts!r}).")
    handle: Model = load(model)
    given = read_prompts(prompts) if _is_table(prompts, handle) else handle.prompts(prompts)
    given = given if score is None else [replace(prompt, score=score) for prompt in given]
    with spreading(handle, workers, ray) as spread:
        result = run_analyzer(configured, name, handle, given, spread)
    return replace(result, analyzer=name) if isinstance(analyzer, str) else result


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


def run_analyzer(analyzer: Any, name: str, model: Model, prompts: list[Prompt], spread: Spread) -> Result:
    if spread is not map and not can_spread(analyzer):
        warn(f"{name} cannot be spread over workers (its `run` takes no `spread`), so it runs in this process.")
        spread = map
    result = analyzer.run(model, prompts) if spread is map else analyzer.run(model, prompts, spread=spread)
    if not isinstance(result, Result):
        raise InterpError(
            f"{name}.run returned a {type(result).__name__}. End it with "
            "`return interp.Result.of(self, model, prompts, ...)`."
        )
    return result


def _is_table(source: Any, model: Model) -> bool:
    if isinstance(source, os.PathLike):
        return not os.fspath(source).lower().endswith(SUFFIXES.get(model.modality, ()))
    return hasattr(source, "columns") or hasattr(source, "column_names")
