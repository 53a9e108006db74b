"""Picks the numbers of a result or an artifact that a series follows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.result import Result
from interp.errors import InterpError, first_line, suggest

Followed = str | Callable[[Any], Any]
_WHOLE_NAMES = ("site", "edge", "component")
_NAME_PARTS = ("sender", "receiver", "layer", "head")
_PLACES = ("position", "span", "percent", "group")
_USUAL = ("change", "score", "value", "logit_diff", "answer_prob", "induction", "attribution", "kl")
_USUAL_METRICS = ("auroc", "accuracy", "shift", "lens")


def usual_curve(found: Result | Artifact) -> str:
    """A result's main column, or an artifact's main metric."""
    if isinstance(found, Result) and (columns := _columns(found.records())):
        return next((name for name in _USUAL if name in columns), columns[0])
    paths = [path for path, value in _leaves(_held(found), "") if isinstance(value, float)]
    if not paths:
        raise InterpError(f"{found.analyzer} gives no number to follow. Give `curve`, a function of what it returns.")
    return next((path for name in _USUAL_METRICS for path in paths if name in path.split(".")), paths[0])


def read_curves(found: Result | Artifact, curve: Followed) -> dict[str, float]:
    """By name. A column has one for each site or component, as a mean over the prompts."""
    if callable(curve):
        try:
            value = curve(found)
        except Exception as error:
            raise InterpError(f"`curve` raised {type(error).__name__}: {first_line(error)}") from error
        if not (leaves := dict(_leaves(value, ""))):
            raise InterpError(f"`curve` returned {value!r:.60}. Return a number, or a dict or a list of numbers.")
        return {name or "value": float(own) for name, own in leaves.items()}
    records = found.records() if isinstance(found, Result) else []
    if any(curve in row for row in records) and all(isinstance(row.get(curve), Real | None) for row in records):
        rows = defaultdict(list)
        for row in (row for row in records if row.get(curve) is not None):
            rows[_name(row) or curve].append(float(row[curve]))
        return {name: fmean(values) for name, values in rows.items()}
    leaves = dict(_leaves(_held(found), ""))
    if own := {path: float(value) for path, value in leaves.items() if f"{path}.".startswith(f"{curve}.")}:
        return {path.removeprefix(f"{curve}.").removesuffix(".value"): value for path, value in own.items()}
    known = [*_columns(records), *dict.fromkeys(path.partition(".")[0] for path in leaves)]
    raise InterpError(
        f"{found.analyzer} has no value {curve!r}.{suggest(curve, known)} Give a function, a column of its table, "
        f"or keys joined by dots: {', '.join(dict.fromkeys(known))}."
    )


def _held(found: Result | Artifact) -> dict[str, Any]:
    return {**getattr(found, "metrics", {}), **found.data}


def _columns(records: Sequence[Mapping[str, Any]]) -> list[str]:
    names = (
        name for row in records for name, value in row.items() if isinstance(value, float) and math.isfinite(value)
    )
    return list(dict.fromkeys(names))


def _name(row: Mapping[str, Any]) -> str:
    whole = [str(row[key]) for key in _WHOLE_NAMES if row.get(key) is not None][:1]
    parts = [f"{key} {row[key]}" for key in (*(() if whole else _NAME_PARTS), *_PLACES) if row.get(key) is not None]
    return ", ".join([*whole, *parts])


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every number, with the keys that lead to it. An estimate stands for its value."""
    value = value.to_dict() if hasattr(value, "iloc") else value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Real):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            if key not in ("low", "high") or "value" not in value:
                yield from _leaves(item, f"{path}.{key}" if path else str(key))
