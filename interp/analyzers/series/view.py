"""A value over checkpoints or seeds, as curves with their range."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from interp.analyzers.base.result import Result
from interp.report import Block, Curve, Curves, Fold, Table, Verdict, between, number

_DRAWN = 6


@dataclass(frozen=True)
class Run:
    """One model of a series."""

    x: float
    model: dict[str, Any]
    values: dict[str, float]
    beats_control: bool | None
    result: dict[str, Any] | None
    """As it would be saved. None for a fit."""


@dataclass(frozen=True, kw_only=True)
class SeriesFindings:
    of: str
    """The analyzer."""
    curve: str
    runs: list[Run]
    failures: list[str]


class SeriesResult(Result[SeriesFindings]):
    """`to_frame()` has a row for each model and curve, and `results` each model's own result."""

    @property
    def results(self) -> list[Result]:
        return [Result.from_dict(run.result) for run in self.found.runs if run.result]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "x": run.x,
                "model": run.model["name"],
                "revision": run.model.get("revision"),
                "name": name,
                "value": value,
            }
            for run in self.found.runs
            for name, value in run.values.items()
        ]

    def findings(self) -> list[Block]:
        found = self.found
        values: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        for run in sorted(found.runs, key=lambda run: run.x):
            for name, value in (item for item in run.values.items() if math.isfinite(item[1])):
                values[name][run.x].append(value)
        if not values:
            return [Verdict(None, f"No model has a value of {found.curve}.")]
        ranges = {name: [one for own in by_x.values() for one in own] for name, by_x in values.items()}
        shown = sorted(values, key=lambda name: min(ranges[name]) - max(ranges[name]))[:_DRAWN]
        curves = [_curve(name, values[name]) for name in shown]
        xs = sorted({run.x for run in found.runs})
        table = [{"x": f"{x:g}", **{name: _spread(values[name].get(x, [])) for name in shown}} for x in xs]
        caption = f"The {len(shown)} that vary most, of {len(values):,}. " * (len(values) > len(shown))
        caption += "Where several models share an x: their mean, standard deviation and range." * (
            len(xs) < len(found.runs)
        )
        models = [
            {"x": f"{run.x:g}", "model": run.model["name"], "revision": (run.model.get("revision") or "")[:12] or None}
            | {"beats its control": {True: "yes", False: "no", None: None}[run.beats_control]}
            for run in found.runs
        ]
        logarithmic = xs[0] > 0 and xs[-1] > 100 * xs[0]
        return [
            self._verdict(shown[0], values[shown[0]]),
            Curves(curves, "checkpoint", found.curve, f"{found.of} over {len(found.runs)} models", log_x=logarithmic),
            Table.of(table, caption=caption.strip()),
            Fold("The models", [Table.of(models)]),
        ]

    def _verdict(self, name: str, by_x: dict[float, list[float]]) -> Verdict:
        found, (first, *rest) = self.found, by_x
        what = found.curve if name in (found.curve, "value") else f"{found.curve} of {name}"
        course = (
            f"goes from {_spread(by_x[first])} at {first:g} to {_spread(by_x[rest[-1]])} at {rest[-1]:g}"
            if rest
            else ""
        )
        text = f"Over {len(found.runs)} models, {what} {course or f'is {_spread(by_x[first])}'}."
        if not (tested := [run.beats_control for run in found.runs if run.beats_control is not None]):
            return Verdict(None, text)
        return Verdict(sum(tested) > len(tested) / 2, f"{text} {found.of} beats its control in {sum(tested)} of them.")


def _curve(name: str, by_x: dict[float, list[float]]) -> Curve:
    groups = by_x.values()
    return Curve(name, list(by_x), [*map(fmean, groups)], [*map(min, groups)], [*map(max, groups)])


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return number(values[0] if values else None, ".3g")
    return f"{fmean(values):.3g} ± {stdev(values):.2g} ({between(min(values), max(values), '.3g')})"
