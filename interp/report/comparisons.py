"""A finding beside its controls: one sentence, and a chart of their values and intervals."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from interp.report.text import Bounded, number, with_interval

Score = Bounded | float | None
_NAMED = 2
"""The sentence names so many controls, the strongest first."""


@dataclass(frozen=True)
class ComparedRow:
    name: str
    value: float
    low: float | None
    high: float | None
    control: bool


@dataclass(frozen=True)
class Comparison:
    """It is drawn in pages only, so put its numbers in a table as well."""

    measure: str
    """What is measured, as it would begin a sentence."""
    rows: Sequence[ComparedRow]
    spec: str = ".2f"
    lower_is_better: bool = False
    template: ClassVar[str] = "comparison"

    @classmethod
    def of(
        cls, measure: str, own: Mapping[str, Score], controls: Mapping[str, Score], spec: str, lower_is_better: bool
    ) -> "Comparison | None":
        """None unless both sides have a value."""
        scores: list[tuple[str, Any, bool]] = [
            (*one, side is controls) for side in (own, controls) for one in side.items()
        ]
        rows = [
            ComparedRow(
                name, getattr(score, "value", score), getattr(score, "low", None), getattr(score, "high", None), control
            )
            for name, score, control in scores
            if score is not None
        ]
        rows = [row for row in rows if math.isfinite(row.value)]
        if len({row.control for row in rows}) < 2:
            return None
        if any(row.value for row in rows) and not any(re.search("[1-9]", format(row.value, spec)) for row in rows):
            spec = "+.2g" if "+" in spec else ".2g"  # all would read as zero
        return cls(measure, rows, spec, lower_is_better)

    @property
    def sentence(self) -> str:
        own = [row for row in self.rows if not row.control]
        controls = sorted(
            (row for row in self.rows if row.control), key=lambda row: row.value, reverse=not self.lower_is_better
        )
        ours = f"{self.written(own[0])} for {own[0].name}" if len(own) == 1 else self._listed(own)
        others = f", the strongest of {len(controls)} controls" * (len(controls) > _NAMED)
        return f"{self.measure} is {ours}, against {self._listed(controls[:_NAMED])}{others}."

    def written(self, row: ComparedRow) -> str:
        return number(row.value, self.spec) if row.low is None else with_interval(row, self.spec)

    def across(self, value: float) -> float:
        """A value's place on the chart's axis, in percent. The axis holds zero."""
        ends = [
            end
            for row in self.rows
            for end in (0, row.value, row.low, row.high)
            if end is not None and math.isfinite(end)
        ]
        share = (value - min(ends)) / (max(ends) - min(ends) or 1)
        return round(2 + 96 * min(max(share, 0), 1), 1)

    def terminal(self) -> None:
        return None

    def _listed(self, rows: Sequence[ComparedRow]) -> str:
        *others, last = (f"{number(row.value, self.spec)} for {row.name}" for row in rows)
        return f"{', '.join(others)} and {last}" if others else last
