"""Sounds that a page can play, each beside a strip that is shaded by a number over its time."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from rich.console import RenderableType
from rich.table import Table as RichTable

from interp.report.blocks import captioned, literal
from interp.report.heatmap import Heatmap

_BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Sound:
    label: str
    values: Sequence[float]
    """At equal steps from its start to its end."""
    mp3: bytes | None = None
    remark: str = ""

    def data_url(self) -> str:
        return "data:audio/mpeg;base64," + base64.b64encode(self.mp3 or b"").decode()


@dataclass(frozen=True)
class Sounds:
    rows: Sequence[Sound]
    title: str = ""
    caption: str = ""
    limit: float | None = None
    """The size that gets the full colour; by default the largest in any row."""
    template: ClassVar[str] = "sounds"

    @cached_property
    def palette(self) -> Heatmap:
        return Heatmap([row.values for row in self.rows], (), (), limit=self.limit)

    def terminal(self) -> RenderableType:
        grid = RichTable.grid(padding=(0, 2))
        for row in self.rows:
            heights = (min(abs(value) / self.palette.scale, 1.0) for value in row.values)
            bars = "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
            grid.add_row(literal(row.label, "dim"), literal(f"|{bars}|", "blue"), literal(row.remark))
        return captioned(self.title, grid, self.caption)
