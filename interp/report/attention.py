"""Attention patterns to look at: every head small, one large, and the prompt shaded for the token under the mouse."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rich.console import RenderableType

from interp.report.figures import figure_url
from interp.report.text import printable
from interp.report.tokens import ShadedRow, ShadedTokens

_MOST_CELLS = 1_500_000
_MOST_NAMED = 40
"""Of a figure's tokens."""


@dataclass(frozen=True)
class AttentionPatterns:
    """`AttentionPatterns(tokens, ["4.11"], weights)`. The terminal shows the `first` head's last row."""

    tokens: Sequence[str]
    heads: Sequence[str]
    """Each is `layer.head`."""
    weights: Any
    """`[head, query, key]`."""
    title: str = ""
    caption: str = ""
    first: int = 0
    """The index of the head that opens large."""

    template: ClassVar[str] = "attention"
    inches: ClassVar[tuple[float, float]] = (6, 5)

    @staticmethod
    def room(tokens: int) -> int:
        """How many heads a page has room for."""
        return max(_MOST_CELLS // tokens**2, 1)

    def payload(self) -> dict[str, Any]:
        """Each weight is one byte, which is enough for two decimals."""
        import numpy as np

        levels = np.rint(255 * np.clip(self.weights, 0, 1)).astype(np.uint8)
        return {
            "tokens": [*map(printable, self.tokens)],
            "heads": list(self.heads),
            "first": self.first,
            "weights": base64.b64encode(levels.tobytes()).decode(),
        }

    def data_url(self) -> str:
        return figure_url(self)

    def draw(self, figure: Any) -> None:
        axes = figure.add_subplot(xlabel="key", ylabel="query", title=f"head {self.heads[self.first]}")
        figure.colorbar(axes.imshow(self.weights[self.first], cmap="Blues", vmin=0, vmax=1, interpolation="nearest"))
        named = range(0, len(self.tokens), -(-len(self.tokens) // _MOST_NAMED))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(named, [printable(self.tokens[index])[:16] for index in named], fontsize=8)
        axes.tick_params("x", labelrotation=90)

    def terminal(self) -> RenderableType:
        row = ShadedRow(self.tokens, [*map(float, self.weights[self.first][-1])], f"head {self.heads[self.first]}")
        return ShadedTokens([row], "Where the last token attends", "The page has every head.", limit=1).terminal()
