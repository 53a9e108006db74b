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
from interp.report.text import between, number, printable

_BLUE, _RED = (33, 102, 172), (178, 24, 43)
_LUMA = (0.2126, 0.7152, 0.0722)
_EVEN_CONTRAST = 0.179
"""The luminance on which black and white text have the same contrast, of 4.6 to 1."""
_CHARACTER, _LINE, _MARGIN = 0.095, 0.17, 1.5
"""In inches: what a tick's label takes across and down, and what a figure needs beside its cells."""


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
    interval: Any = None
    """The `low` and `high` end for each cell, which a page gives with its value."""
    unit: str = ""
    """What the colours measure."""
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
        mixed = [round(255 + (channel - 255) * strength) for channel in (_RED if (value or 0) < 0 else _BLUE)]
        light = sum(weight * ((part / 255 + 0.055) / 1.055) ** 2.4 for weight, part in zip(_LUMA, mixed, strict=True))
        return "#ffffff" if light < _EVEN_CONTRAST else "#000000", "#{:02x}{:02x}{:02x}".format(*mixed)

    @cached_property
    def least(self) -> float:
        """Where its colours start: at zero if no value is below."""
        return -self.scale if any((value or 0) < 0 for row in self.values for value in row) else 0.0

    def said(self, row: int, column: int) -> str:
        """A cell's value, with its interval."""
        text = number(self.values[row][column], ".4g")
        if self.interval is None or math.isnan(low := self.interval.low[row][column]):
            return text
        return f"{text} (95% interval {between(low, self.interval.high[row][column], '.3g')})"

    @property
    def upright(self) -> bool:
        """Whether its column names fit a narrow window without being turned on their side."""
        return len(self.columns) <= 16 and all(len(name) <= 2 for name in self.columns)

    @cached_property
    def characters(self) -> tuple[int, int, int]:
        """The widths of its row names, of its widest cell, and of all its columns with their names."""
        cells = [
            max((len(self.label(r, c)) for r in range(len(self.rows))), default=1) for c in range(len(self.columns))
        ]
        named = sum(max(cell, len(name)) + 2 for cell, name in zip(cells, self.columns, strict=True))
        return max(map(len, [self.corner, *self.rows])), max(cells, default=1), named

    @property
    def inches(self) -> tuple[float, float]:
        return min(2.6 + 0.4 * len(self.columns), 16), min(1.6 + 0.28 * len(self.rows), 16)

    def draw(self, figure: Any) -> None:
        """For a file. A page has it as a table, whose numbers can be copied."""
        import numpy as np
        from matplotlib.colors import LinearSegmentedColormap

        stops = dict.fromkeys((self.least, 0.0, self.scale))
        shades = LinearSegmentedColormap.from_list("signed", [self.colours(stop)[1] for stop in stops])
        values, (down, _, across) = np.array(self.values, dtype=float), printable(self.corner).partition("\\")
        axes = figure.add_subplot(xlabel=across.strip(), ylabel=down.strip())
        colours = {"cmap": shades.with_extremes(bad="#cccccc"), "vmin": self.least, "vmax": self.scale}
        image = axes.imshow(values, aspect="auto", interpolation="nearest", **colours)
        figure.colorbar(image, label=printable(self.unit or "value"))
        (width, height), longest = figure.get_size_inches(), max(map(len, self.columns))
        for axis, names, room, each in (
            (axes.xaxis, self.columns, width - _MARGIN, _LINE if longest > 3 else _CHARACTER * (longest + 0.7)),
            (axes.yaxis, self.rows, height - _MARGIN / 2, _LINE),
        ):
            named = range(0, len(names), math.ceil(len(names) * each / max(room, each)))
            axis.set_ticks(named, [printable(names[index]) for index in named])
        axes.tick_params("x", labelrotation=90 if longest > 3 else 0)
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
