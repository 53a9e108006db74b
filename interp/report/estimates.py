"""A figure and its interval as one cell."""

from collections.abc import Mapping

from interp.report.text import number


def with_interval(estimate: Mapping[str, float | None] | None, spec: str = ".2f") -> str:
    """`0.87 (0.81 to 0.92)` from a `value`, a `low` and a `high`."""
    if estimate is None:
        return "-"
    value, low, high = (number(estimate[key], spec) for key in ("value", "low", "high"))
    return f"{value} (no interval)" if estimate["low"] is None else f"{value} ({low} to {high})"
