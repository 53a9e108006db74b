"""A grid of numbers, shaded blue above zero and red below."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from interp.report.blocks import captioned, literal
from interp.report.text import number, printable

_BLUE, _RED = (33, 102, 172), (178, 24, 43)
_MOST_NAMED = 50
"""Of a figure's rows or columns."""


@dataclass(frozen=True)
class Heatmap:
    """A grid of numbers with labelled rows and columns."""

    values: Any
    """`[row][column]`, as lists or an array. None and NaN are empty cells."""
    rows: Sequence[Any]
    columns: Sequence[Any]
    corner: str = ""
    """Names the axes, such as `layer \\ head`."""
    title: str = ""
    caption: str = ""
    labels: Sequence[Sequence[str]] | None = None
    """What to write in each cell instead of its value. Such a map appears in pages only."""
    limit: float | None = None
    """The size that gets the full colour; by default the largest."""
    template: ClassVar[str] = "heatmap"

    def __post_init__(self) -> None:
        cells = [[None if v is None or math.isnan(v) else float(v) for v in row] for row in self.values]
        vars(self).update(values=cells, rows=[*map(str, self.rows)], columns=[*map(str, self.columns)])

    @cached_property
    def scale(self) -> float:
        return self.limit or max((abs(v) for row in self.values for v in row if v is not None), default=0.0) or 1.0

    def label(self, row: int, column: int) -> str:
        if self.labels is not None:
            return self.labels[row][column]
        return number(self.values[row][column], ".2f" if 0.05 <= self.scale < 100 else ".2g")

    def colours(self, value: float | None) -> tuple[str, str]:
        """Text and background."""
        strength = min(abs(value or 0.0) / self.scale, 1.0)
        mixed = (round(255 + (channel - 255) * strength) for channel in (_RED if (value or 0) < 0 else _BLUE))
        return "#ffffff" if strength > 0.6 else "#1c1c1c", "#{:02x}{:02x}{:02x}".format(*mixed)

    @property
    def inches(self) -> tuple[float, float]:
        return min(2.6 + 0.4 * len(self.columns), 16), min(1.6 + 0.28 * len(self.rows), 16)

    def draw(self, figure: Any) -> None:
        """For a file. A page has it as a table, whose numbers can be copied."""
        import numpy as np
        from matplotlib.colors import LinearSegmentedColormap

        shades = LinearSegmentedColormap.from_list("signed", [self.colours(s * self.scale)[1] for s in (-1, 0, 1)])
        values, (down, _, across) = np.array(self.values, dtype=float), printable(self.corner).partition("\\")
        axes = figure.add_subplot(xlabel=across.strip(), ylabel=down.strip())
        colours = {"cmap": shades.with_extremes(bad="#cccccc"), "vmin": -self.scale, "vmax": self.scale}
        figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest", **colours))
        for axis, names in ((axes.xaxis, self.columns), (axes.yaxis, self.rows)):
            named = range(0, len(names), -(-len(names) // _MOST_NAMED))
            axis.set_ticks(named, [printable(names[index]) for index in named])
        axes.tick_params("x", labelrotation=90 if max(map(len, self.columns)) > 3 else 0)
        for row, column in np.ndindex(values.shape) if self.labels is not None else ():
            text = {"color": self.colours(self.values[row][column])[0], "fontsize": 7, "ha": "center", "va": "center"}
            axes.text(column, row, printable(self.label(row, column)), **text)

    def terminal(self) -> RenderableType | None:
        return None if self.labels is not None else captioned(self.title, self, self.caption)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """As many columns as fit, then the next ones below: a number is never cut."""
        margin = max(literal(name).cell_len for name in (self.corner, *self.rows))
        bands: list[list[int]] = [[]]
        used = margin
        for column, name in enumerate(self.columns):
            width = 1 + max(literal(name).cell_len, *(len(self.label(row, column)) for row in range(len(self.rows))))
            if bands[-1] and used + width > options.max_width:
                bands.append([])
                used = margin
            bands[-1].append(column)
            used += width
        for band in bands:
            table = RichTable(box=None, padding=(0, 0, 0, 1), pad_edge=False, header_style="dim")
            for name in (self.corner, *(self.columns[column] for column in band)):
                table.add_column(literal(name), justify="right")
            for row, name in enumerate(self.rows):
                cells = [Text(self.label(row, c), " on ".join(self.colours(self.values[row][c]))) for c in band]
                table.add_row(literal(name, "dim"), *cells)
            yield table
