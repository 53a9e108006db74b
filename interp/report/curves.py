"""Line plots, drawn by matplotlib."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, ClassVar

from interp.report.figures import figure_url
from interp.report.text import Bounded, printable

_LISTED_INSIDE = 4
"""Curves, above which a legend would cover some of them."""
_MARKED = 40
"""Points in a curve, above which their markers would hide it."""


@dataclass(frozen=True)
class Curve:
    """One line of a plot, with an optional band."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float | None] | None = None
    high: Sequence[float | None] | None = None
    control: bool = False
    """A null or a baseline, drawn in grey, each with dashes of its own."""

    @classmethod
    def of(
        cls,
        name: str,
        x: Sequence[float],
        estimates: Iterable[Bounded | None],
        control: bool = False,
        scale: float = 1,
    ) -> "Curve":
        """A line through estimates, with their intervals as its band."""
        points = [(one.value, one.low, one.high) if one else (None, None, None) for one in estimates]
        y, low, high = ([None if p[part] is None else scale * (p[part] or 0.0) for p in points] for part in range(3))
        return cls(name, x, y, low, high, control)


@dataclass(frozen=True)
class Curves:
    """A line plot. It appears in pages only, so put its numbers in a table as well."""

    curves: Sequence[Curve]
    x_label: str
    y_label: str
    title: str = ""
    caption: str = ""
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    template: ClassVar[str] = "curves"

    def terminal(self) -> None:
        return None

    def data_url(self) -> str:
        return figure_url(self)

    @property
    def inches(self) -> tuple[float, float]:
        return 8.2 if len(self.curves) > _LISTED_INSIDE else 6.4, 3.2

    def draw(self, figure: Any) -> None:
        import numpy as np
        from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

        axes = figure.add_subplot(xlabel=printable(self.x_label), ylabel=printable(self.y_label))
        lines, dashes = [], cycle(("--", ":", "-."))
        for curve in self.curves:
            style = {"color": "#777777", "linestyle": next(dashes)} if curve.control else {}
            marker = "." if len(curve.x) <= _MARKED else ""
            lines += axes.plot(curve.x, np.array(curve.y, dtype=float), marker=marker, **style)
            if curve.low is not None and curve.high is not None:
                low, high = np.array([curve.low, curve.high], dtype=float)
                axes.fill_between(curve.x, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        if self.log_x:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())  # its labels are maths, which is turned off
            if len(ticks := {x for curve in self.curves for x in curve.x}) <= 10:
                axes.set_xticks(sorted(ticks))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        elif all(isinstance(x, int) for curve in self.curves for x in curve.x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        if self.y_range is not None:
            axes.set_ylim(*self.y_range)
        axes.spines[["top", "right"]].set_visible(False)
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(lines) > _LISTED_INSIDE else {}
        axes.legend(lines, [printable(curve.name) for curve in self.curves], frameon=False, **beside)
