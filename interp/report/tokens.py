"""Running text with a number on each token, shaded blue above a centre and red below it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from interp.report.blocks import captioned, literal
from interp.report.heatmap import Heatmap
from interp.report.text import number, printable, quoted


@dataclass(frozen=True)
class ShadedRow:
    tokens: Sequence[str]
    values: Sequence[float | None]
    """One for each token; None leaves it unshaded."""
    label: str = ""
    mark: int | None = None
    """The index of a token to point out. It is bracketed in a terminal, which may have no colour."""

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.values):
            raise ValueError(f"{len(self.tokens)} tokens cannot be shaded by {len(self.values)} values.")


@dataclass(frozen=True)
class ShadedTokens:
    """`ShadedTokens([ShadedRow(tokens, probabilities)], centre=0.5, limit=0.5)`. A page shows values on hover."""

    rows: Sequence[ShadedRow]
    title: str = ""
    caption: str = ""
    centre: float = 0.0
    limit: float | None = None
    """The distance from the centre that gets the full colour; by default the largest in any row."""
    legend: str = ""
    """What the colours mean. A terminal without colour leaves it out, and names each row's strongest tokens."""
    named: int = 3
    """How many of them."""
    template: ClassVar[str] = "shaded"

    @cached_property
    def _palette(self) -> Heatmap:
        offsets = [[value - self.centre for value in row.values if value is not None] for row in self.rows]
        return Heatmap(offsets, (), (), limit=self.limit)

    def colours(self, value: float | None) -> tuple[str, str]:
        """Text and background."""
        return self._palette.colours(None if value is None else value - self.centre)

    def terminal(self) -> RenderableType:
        return self

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        coloured = console.color_system is not None and not console.no_color
        grid = RichTable.grid(padding=(0, 2))
        grid.add_column(overflow="fold")
        grid.add_column(overflow="fold")
        for row in self.rows:
            line = Text()
            for index, (token, value) in enumerate(zip(row.tokens, row.values, strict=True)):
                shown = f"[{printable(token)}]" if index == row.mark else printable(token)
                line.append(shown, "" if value in (None, self.centre) else " on ".join(self.colours(value)))
            grid.add_row(literal(row.label, "dim"), line)
            if not coloured and row.mark is None and (strongest := self._strongest(row)):
                grid.add_row("", literal(f"strongest: {strongest}"))
        yield captioned(self.title, grid, f"{self.legend * coloured} {self.caption}".strip())

    def _strongest(self, row: ShadedRow) -> str:
        shaded = [
            (token, value)
            for token, value in zip(row.tokens, row.values, strict=True)
            if value not in (None, self.centre)
        ]
        shaded.sort(key=lambda one: -abs((one[1] or 0) - self.centre))
        return ", ".join(f"{quoted(token)} {number(value, '.2g')}" for token, value in shaded[: self.named])
