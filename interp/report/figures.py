"""The blocks that matplotlib draws, as images for a page and as files for a paper."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from interp.errors import InterpError
from interp.report.blocks import Block, Fold
from interp.report.text import printable

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "interp", "pdf.fonttype": 42}
"""Text is never read as maths and stays editable, and a figure is the same each time."""
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@runtime_checkable
class Plot(Protocol):
    """It may have a `title`, and a `style` of matplotlib's settings."""

    @property
    def inches(self) -> tuple[float, float]: ...

    def draw(self, figure: Any) -> None: ...


def figure_url(plot: Plot) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(_rendered(plot, "svg", "")).decode()


def figure_file(blocks: Sequence[Block], path: str | os.PathLike[str], index: int = 0) -> bytes:
    """One of the plots among these blocks, counted from 0 in the order of the page, in the format that `path` names."""
    if (suffix := Path(path).suffix.lower()) not in FIGURE_SUFFIXES:
        raise InterpError(f"A figure is saved as .png, .pdf or .svg, not as {os.fspath(path)!r}.")
    plots = list(_plots(blocks))
    if not -len(plots) <= index < len(plots):
        having = f"only {len(plots)}, counted from 0" if plots else "no heat map or curve. Save its page, as .html"
        raise InterpError(f"There is no figure {index}: this has {having}.")
    return _rendered(plots[index], suffix[1:], getattr(plots[index], "title", ""))


def _plots(blocks: Sequence[Block]) -> Iterator[Plot]:
    for block in blocks:
        if isinstance(block, Fold):
            yield from _plots(block.blocks)
        elif isinstance(block, Plot):
            yield block


def _rendered(plot: Plot, kind: str, title: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({**_STYLE, **getattr(plot, "style", {})}):
        figure, image = Figure(figsize=plot.inches, layout="constrained"), io.BytesIO()
        plot.draw(figure)
        if title:
            figure.suptitle(printable(title), fontsize="medium", wrap=True)
        figure.savefig(image, format=kind, dpi=200, metadata=_UNDATED[kind])
    return image.getvalue()
