"""What results and artifacts share: their typed findings, and showing them as text, a page or figures."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from interp.errors import InterpError, first_line
from interp.report import Block, html_fragment, html_page, plain_text
from interp.report.figures import FIGURE_SUFFIXES, Inches, figure_file, figure_of
from interp.report.page import PAGE_SUFFIXES
from interp.store import from_plain
from interp.store.outputs import write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWN_SUFFIXES = (*PAGE_SUFFIXES, *FIGURE_SUFFIXES)
Findings = TypeVar("Findings", covariant=True)


class Displayable(Generic[Findings]):
    """The base of `Result` and `Artifact`. A subclass gives its blocks in `findings` and `view`."""

    analyzer: str
    model: dict[str, Any]

    def _read_findings(self, saved: dict[str, Any]) -> Findings:
        """The saved findings as the record that the class names, as in `class LensResult(Result[LensFindings])`."""
        bases = (base for kind in type(self).__mro__ for base in vars(kind).get("__orig_bases__", ()))
        kinds = (kind.__bound__ if isinstance(kind, TypeVar) else kind for base in bases for kind in get_args(base))
        named: Any = next(filter(None, kinds), dict)
        try:
            return from_plain(named, saved)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"they lack {error}" if isinstance(error, KeyError) else first_line(error)
            raise InterpError(f"These findings of {self.analyzer} are damaged: {cause}.") from error

    def findings(self) -> list[Block]:
        raise NotImplementedError

    def view(self, paged: bool = False) -> list[Block]:
        raise NotImplementedError

    def figure(self, index: int = 0, *, title: str | None = None, size: Inches | None = None) -> "Figure":
        """`result.figure(title="Heads", size=(4, 3))` is one of its plots, counted from 0, as a matplotlib figure.

        `size` is in inches, and `title=""` leaves the title out. Restyle it through its `axes`, then `savefig` it.
        """
        return figure_of(self.findings(), index, title, size)

    def save_figure(
        self, path: str | os.PathLike[str], index: int = 0, *, title: str | None = None, size: Inches | None = None
    ) -> Path:
        """`result.save_figure("heads.pdf")` writes that `figure` as PNG, PDF or SVG, with its text editable."""
        return write_output(path, figure_file(self.findings(), path, index, title, size))

    def to_html(self) -> str:
        """One self-contained page."""
        return html_page(f"{self.analyzer} on {self.model.get('name')}", self.view(paged=True))

    def __repr__(self) -> str:
        return plain_text(self.view())

    def _repr_html_(self) -> str:
        return html_fragment(self.view(paged=True))

    def _save_drawing(self, path: str | os.PathLike[str]) -> Path:
        """Its page or its first figure, by the name's ending."""
        return (
            write_output(path, self.to_html()) if Path(path).suffix.lower() in PAGE_SUFFIXES else self.save_figure(path)
        )
