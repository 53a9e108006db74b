"""The blocks that matplotlib draws, as images for a page and as files for a paper."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from interp.errors import InterpError, warn
from interp.report.blocks import Block, Fold
from interp.report.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Inches = tuple[float, float]
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "interp", "pdf.fonttype": 42}
"""Text is never read as maths and stays editable, and a figure is the same each time."""
_NO_GLYPH = r"Glyph (\d+) .*missing from"
_WIDE_FONTS = "Sans CJK|Source Han Sans|WenQuanYi|PingFang|Hiragino Sans|YaHei|Malgun|Arial Unicode"
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@runtime_checkable
class Plot(Protocol):
    """A block that matplotlib draws. It may have a `title`, and a `style` of matplotlib's settings."""

    @property
    def inches(self) -> tuple[float, float]: ...

    def draw(self, figure: Any) -> None: ...


@runtime_checkable
class Moving(Protocol):
    def stills(self) -> Sequence[Plot]: ...


def figure_url(plot: Plot) -> str:
    return svg_url(_rendered(plot, "svg", "", None))


def svg_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def figure_of(blocks: Sequence[Block], index: int, title: str | None, size: Inches | None) -> "Figure":
    """One of the plots among these blocks, counted from 0 in the order of the page."""
    with _drawn(_chosen(blocks, index), title, size) as figure:
        return figure


def figure_file(
    blocks: Sequence[Block],
    path: str | os.PathLike[str],
    index: int = 0,
    title: str | None = None,
    size: Inches | None = None,
) -> bytes:
    """Like `figure_of`, in the format that `path` names."""
    if (suffix := Path(path).suffix.lower()) not in FIGURE_SUFFIXES:
        raise InterpError(f"A figure is saved as .png, .pdf or .svg, not as {os.fspath(path)!r}.")
    return _rendered(_chosen(blocks, index), suffix[1:], title, size)


def _chosen(blocks: Sequence[Block], index: int) -> Plot:
    plots = list(_plots(blocks))
    if not isinstance(index, int) or not -len(plots) <= index < len(plots):
        having = f"only {len(plots)}, counted from 0" if plots else "no heat map or curve. Save its page, as .html"
        raise InterpError(f"There is no figure {index!r}: this has {having}.")
    return plots[index]


def _plots(blocks: Sequence[Block]) -> Iterator[Plot]:
    for block in blocks:
        if isinstance(block, Fold):
            yield from _plots(block.blocks)
        elif isinstance(block, Moving):
            yield from block.stills()
        elif isinstance(block, Plot):
            yield block


def _rendered(plot: Plot, kind: str, title: str | None, size: Inches | None) -> bytes:
    with _drawn(plot, title, size) as figure, warnings.catch_warnings(record=True) as raised:
        warnings.filterwarnings("always", _NO_GLYPH)
        figure.savefig(image := io.BytesIO(), format=kind, dpi=200, metadata=_UNDATED[kind])
    missing = set()
    for one in raised:
        if found := re.match(_NO_GLYPH, str(one.message)):
            missing.add(chr(int(found[1])))
        else:
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)
    if missing and kind != "svg":  # which holds text, for the viewer's fonts
        warn(
            f"No installed font has {printable(''.join(sorted(missing)[:12]))}, so this figure shows boxes there. Save "
            "it as .svg, or install a font such as Noto Sans CJK."
        )
    return image.getvalue()


@cache
def _fallback_fonts() -> list[str]:
    from matplotlib.font_manager import get_font_names

    return sorted(name for name in get_font_names() if re.search(_WIDE_FONTS, name))[:3]


@contextmanager
def _drawn(plot: Plot, title: str | None, size: Inches | None) -> Iterator["Figure"]:
    """Some of matplotlib's settings are read only on saving, so they last for the block."""
    import matplotlib

    from interp.report.shown_figure import ShownFigure

    if size is not None and not (
        isinstance(size, Sequence) and [isinstance(x, Real) and x > 0 for x in size] == [True] * 2
    ):
        raise InterpError(f"`size` is a width and a height in inches, such as (4, 3), not {size!r}.")
    fonts: Any = {"font.family": [*matplotlib.rcParams["font.family"], *_fallback_fonts()]}
    with matplotlib.rc_context({**_STYLE, **fonts, **getattr(plot, "style", {})}):
        figure = ShownFigure(figsize=size or plot.inches, layout="constrained")
        plot.draw(figure)
        if title := getattr(plot, "title", "") if title is None else title:
            figure.suptitle(printable(title), fontsize="medium", wrap=True)
        yield figure
