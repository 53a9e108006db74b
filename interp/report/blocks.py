"""Headings, notes, tokens and tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from interp.report.text import printable
from interp.token_labels import join_tokens

Cell = str | Sequence[str]
"""One line, or several."""


class Block(Protocol):
    """A part of a report, which renders in a terminal and in a page."""

    template: ClassVar[str]
    """The name of its macro in `templates/blocks.html`."""

    def terminal(self) -> RenderableType | None: ...


def literal(text: object, style: str = "") -> Text:
    return Text(printable(text), style=style)


def captioned(title: str, body: RenderableType, caption: str) -> RenderableType:
    return Group(*([literal(title, "bold")] if title else []), body, *([literal(caption, "dim")] if caption else []))


@dataclass(frozen=True)
class Heading:
    """A title, with a detail beside it."""

    text: str
    detail: str = ""
    template: ClassVar[str] = "heading"

    def terminal(self) -> RenderableType:
        return Text.assemble(literal(self.text, "bold"), literal(f"  {self.detail}".rstrip(), "dim"))


@dataclass(frozen=True)
class Note:
    """A paragraph, or a caution."""

    text: str
    caution: bool = False
    template: ClassVar[str] = "note"

    def terminal(self) -> RenderableType:
        return literal(f"Caution: {self.text}", "yellow") if self.caution else literal(self.text)


@dataclass(frozen=True)
class Tokens:
    """A prompt, with each token's position."""

    tokens: Sequence[str]
    template: ClassVar[str] = "tokens"

    @property
    def as_typed(self) -> str:
        """The prompt itself, where tokens split its characters and so cannot be read along."""
        whole = join_tokens(self.tokens)
        return "" if whole == "".join(self.tokens) else whole

    def terminal(self) -> RenderableType:
        text = Text(f"{printable(self.as_typed)}\n" if self.as_typed else "")
        for position, token in enumerate(self.tokens):
            text.append(printable(token), "cyan").append(f"[{position}]", "dim")
        return text


@dataclass(frozen=True)
class Table:
    """Rows of cells under named columns."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    caption: str = ""
    marked: Sequence[int] = ()
    """The rows that hold the finding, among its controls."""
    template: ClassVar[str] = "table"

    @classmethod
    def of(
        cls, rows: Iterable[Mapping[str, object]], title: str = "", caption: str = "", marked: Sequence[int] = ()
    ) -> "Table":
        """`Table.of([{"layer": 0, "loss": "1.20"}])` names each cell's column beside it.

        None is a dash, and a column that has nothing else is left out.
        """
        rows = list(rows)
        columns = [name for name in (rows[0] if rows else ()) if any(row.get(name) is not None for row in rows)]
        return cls(columns, [[_cell(row.get(name)) for name in columns] for row in rows], title, caption, marked)

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold only numbers, and are set flush right."""
        return [
            all(set(line) <= set("0123456789.,+-%<e ") for row in self.rows for line in self.lines(row[i]))
            for i in range(len(self.columns))
        ]

    @staticmethod
    def lines(cell: Cell) -> Iterator[str]:
        yield from [cell] if isinstance(cell, str) else cell

    def terminal(self) -> RenderableType:
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column, numeric in zip(self.columns, self.numeric, strict=True):
            table.add_column(literal(column), justify="right" if numeric else "left", overflow="fold")
        for index, row in enumerate(self.rows):
            cells = (Text("\n").join(map(literal, self.lines(cell))) for cell in row)
            table.add_row(*cells, style="bold" if index in self.marked else "")
        return captioned(self.title, table, self.caption)


def _cell(value: object) -> Cell:
    return "-" if value is None else value if isinstance(value, Sequence) else str(value)


@dataclass(frozen=True)
class Fold:
    """Detail that a page shows on a click, and the terminal leaves out."""

    summary: str
    blocks: Sequence[Block]
    in_terminal: bool = False
    """Printed there after all."""
    prompt: int | None = None
    """Whose details it holds. The explorer above it opens it when that prompt is chosen."""
    template: ClassVar[str] = "fold"

    def terminal(self) -> RenderableType | None:
        drawn = [one for block in self.blocks if self.in_terminal and (one := block.terminal()) is not None]
        return Group(literal(self.summary, "bold"), *(part for one in drawn for part in ("", one))) if drawn else None
