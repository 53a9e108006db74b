"""Delimited text, and what it shares with a spreadsheet: a header somewhere near the top, and rows under it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from interp.errors import InterpError
from interp.inputs import limits
from interp.inputs.rows import Converted, Naming, Row, column_key

TITLE_ROWS = 20
"""How far down a file the header may be."""
_DELIMITERS = ",;\t|"
_TITLE_LINES = 200

Cells = tuple[str, list[str]]
"""Where a row is, and its cells."""


def delimited_rows(lines: Iterator[str], path: Path, naming: Naming) -> Iterator[Row]:
    top = list(islice(lines, _TITLE_LINES))
    score, skipped, delimiter = _find_header(top, path, naming)
    if not score:
        first = next((line for line in top if line.strip()), "").rstrip("\n")
        detail = f"Its first row should name the columns ({', '.join(naming.columns)}), but is {first[:80]!r}."
        raise naming.no_column(str(path), naming.required, detail)
    return rows_under_header(islice(_cells(chain(top, lines), delimiter, path), skipped, None), naming, delimiter)


def starts_a_table(line: str, naming: Naming) -> bool:
    """Whether a first line is surely a header, as in the tab-separated `.txt` that Excel saves."""
    return any(
        naming.score(cells := line.split(delimiter)) >= (1 if delimiter == "\t" else 2) and len(cells) > 1
        for delimiter in _DELIMITERS
    )


def best_header(rows: Iterable[Sequence[str]], naming: Naming) -> tuple[int, int]:
    """The most wanted columns that one of the top rows names, and the first row that does."""
    scores = [naming.score(cells) for cells in islice(rows, TITLE_ROWS)] or [0]
    return max(scores), scores.index(max(scores))


def rows_under_header(records: Iterator[Cells], naming: Naming, delimiter: str | None = None) -> Iterator[Row]:
    """Without a delimiter the cells are a spreadsheet's, which cannot have slipped into another column."""
    where, header = next(records)
    naming.check_header(header, where)
    names, keys = tuple(header), list(map(column_key, header))
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    spaced = width > 1 and all(cell.startswith(" ") for cell in header[1:width])
    for where, cells in records:
        blank = not "".join(cells).strip() and not any(isinstance(cell, Converted) for cell in cells)
        if blank or cells == header or (width > 1 and _repeats(cells, keys)):
            continue
        if delimiter and (len(cells) < width or "".join(cells[width:]).strip()):
            raise InterpError(
                f"{where}: {len(cells)} cells, but the header has {width}. Text that contains {delimiter!r} "
                'must be in "quotes", and an empty cell still needs its separator.'
            )
        if delimiter and spaced and all(cell.startswith(" ") for cell in cells[1:width]):
            raise InterpError(
                f"{where}: there is a space after every {delimiter!r}, in the header too, so it is unclear which "
                "spaces belong to the text. Remove those that do not, starting with the header's."
            )
        yield naming.from_cells(names, cells, where)


def _repeats(cells: Sequence[str], keys: Sequence[str]) -> bool:
    """Whether a row is the header again, as where two files were joined."""
    return len(cells) == len(keys) and all(
        len(cell) <= len(key) + 8 and column_key(cell) == key for cell, key in zip(cells, keys, strict=True)
    )


def _cells(lines: Iterable[str], delimiter: str, path: Path, strict: bool = True) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InterpError(
            f'{path}, line {line}: a quote is not closed properly ({error}). Inside "quotes", write a quote as "".'
        ) from None


def _find_header(top: list[str], path: Path, naming: Naming) -> tuple[int, int, str]:
    """The best header's score, how many rows come before it, and the delimiter."""
    found = [
        (*best_header((cells[: limits.COLUMNS] for _, cells in _cells(top, delimiter, path, False)), naming), delimiter)
        for delimiter in _DELIMITERS
    ]
    return max(found, key=lambda candidate: (candidate[0], -candidate[1]))
