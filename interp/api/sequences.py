"""`interp.series`: one analyzer over checkpoints or seeds, with one model in memory at a time."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from interp.analyzers import Artifact, Result
from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.series import Run, SeriesFindings, SeriesResult
from interp.analyzers.series.curves import Followed, read_curves, usual_curve
from interp.api.fitting import fit
from interp.api.tracing import trace
from interp.engine import Model, load, release_memory
from interp.errors import InterpError, located, warn
from interp.progress import progress_bar
from interp.report import Verdict
from interp.store import to_plain


def series(
    models: Sequence[Any] | Mapping[float, Any],
    prompts: Any,
    analyzer: Any,
    *,
    curve: Followed | None = None,
    loading: Mapping[str, Any] | None = None,
    **settings: Any,
) -> SeriesResult:
    """`interp.series(["run/checkpoint-100", "run/checkpoint-200"], prompts, "heads", curve="induction")`.

    A model is a Hub name, `name@revision`, a folder, or a function that returns one; `loading` goes to `load`. A dict
    gives each one's place on the curve, or a list of seeds for it. `curve` is a column of the result's table, keys
    joined by dots, or a function of the result. An analyzer that is fitted takes its data in place of the prompts.
    """
    kind = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    verb: Callable[..., Result | Artifact] = trace if hasattr(kind, "run") or not hasattr(kind, "fit") else fit
    prompts = list(prompts) if hasattr(prompts, "__next__") else prompts
    return run_series(
        placed(models),
        lambda given: _loaded(given, loading or {}),
        lambda model: verb(model, prompts, analyzer, **settings),
        curve,
    )


def run_series(
    models: list[tuple[float, Any]],
    opened: Callable[[Any], Model],
    analyzed: Callable[[Model], Result | Artifact],
    curve: Followed | None,
) -> SeriesResult:
    """A model after the first that is refused is left out, so that the others' work is not lost."""
    runs: list[Run] = []
    failures = []
    with progress_bar(len(models), "series", "model") as bar:
        for x, given in models:
            try:
                with located(f"{given}" if isinstance(given, str | os.PathLike) else f"The model at {x:g}"):
                    found = analyzed(opened(given))
                    curve = usual_curve(found) if curve is None else curve
                    beats = next((one.beats for one in found.view() if isinstance(one, Verdict)), None)
                    kept = found.to_dict() if isinstance(found, Result) else None
                    runs.append(Run(x, found.model, read_curves(found, curve), beats, kept))
            except InterpError as error:
                if not runs:
                    raise
                failures.append(f"Left out of the series. {error}")
                warn(failures[-1])
            release_memory()
            bar.update()
    named = curve if isinstance(curve, str) else getattr(curve, "__name__", "value").replace("<lambda>", "value")
    findings = SeriesFindings(of=found.analyzer, curve=named, runs=runs, failures=failures)
    name = os.path.commonprefix([str(run.model["name"]) for run in runs]).rstrip("-_/@") or f"{len(runs)} models"  # noqa: RUF071
    prompts = getattr(found, "prompts", [])
    return SeriesResult(
        "series", found.settings, {"name": name}, prompts, [], failures, found.versions, to_plain(findings)
    )


def placed(models: Any) -> list[tuple[float, Any]]:
    """Each model with its x. In a list that is the last number in its name, if the names differ only there."""
    if isinstance(models, Mapping) and all(isinstance(x, Real) for x in models):
        found = [
            (float(x), one) for x, own in models.items() for one in (own if isinstance(own, list | tuple) else [own])
        ]
    elif isinstance(models, list | tuple):
        names = [os.fspath(one) if isinstance(one, str | os.PathLike) else "" for one in models]
        numbers = [re.findall(r"[0-9]+", name)[-1:] for name in names]
        alike = len({re.sub(r"[0-9]+(?=\D*$)", "", name) for name in names}) == 1 and all(numbers)
        found = [(float(numbers[i][0]) if alike else float(i), one) for i, one in enumerate(models)]
    else:
        raise InterpError(
            "`models` is a list, or a dict from a number, such as the step, to a model or a list of seeds."
        )
    if not found:
        raise InterpError("`models` is empty.")
    return found


def with_revision(given: str) -> tuple[str, str | None]:
    name, at, revision = given.rpartition("@")
    return (name, revision) if at and not os.path.exists(os.path.expanduser(given)) else (given, None)


def _loaded(given: Any, loading: Mapping[str, Any]) -> Model:
    if isinstance(given, str):
        name, revision = with_revision(given)
        return load(name, **{"revision": revision, **loading})
    made = given() if callable(given) and not isinstance(given, Model | torch.nn.Module) else given
    return load(made, **loading)
