"""`interp.prompts`, `interp.task` and `interp.trace`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from interp.analyzers import Analyzer, Result
from interp.analyzers.registry import find_analyzer
from interp.analyzers.settings import configure, defaults
from interp.api.loading import load
from interp.engine import Model, Prompt, Score, as_prompts
from interp.errors import InterpError
from interp.inputs import find_task, names_a_file, read_prompts


def prompts(
    source: Any, *, columns: Mapping[str, str] | None = None, score: Score | None = None, verbatim: bool = False
) -> list[Prompt]:
    """`interp.prompts("pairs.csv")` reads the columns `text`, `answer`, `contrast` and `corrupt`.

    The source is a file, a DataFrame, a `Dataset` or a list of dicts. Spaces in cells are kept.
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

    `model` is anything that `load` takes. Further keywords are the analyzer's settings, and `score`, which
    is set on every prompt.
    """
    chosen = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    name = analyzer if isinstance(analyzer, str) else getattr(chosen, "name", type(chosen).__name__)
    if not callable(getattr(chosen, "run", None)):
        raise InterpError(f"{name} cannot trace: an analyzer has a method `run(model, prompts)`.")
    score = None if "score" in defaults(chosen) else settings.pop("score", None)
    configured = configure(chosen, name, settings)

    if names_a_file(prompts):
        raise InterpError(f"{prompts!r} would be traced as text. To read it, use interp.prompts({prompts!r}).")
    handle: Model = load(model)
    given = read_prompts(prompts) if _is_table(prompts) else as_prompts(prompts, handle.vocabulary.pad_id)
    result = configured.run(handle, given if score is None else [replace(prompt, score=score) for prompt in given])
    if not isinstance(result, Result):
        raise InterpError(
            f"{name}.run returned a {type(result).__name__}. End it with "
            "`return interp.Result.of(self, model, prompts, ...)`."
        )
    return replace(result, analyzer=name) if isinstance(analyzer, str) else result


def _is_table(source: Any) -> bool:
    return isinstance(source, os.PathLike) or hasattr(source, "columns") or hasattr(source, "column_names")
