"""CSV and plain text, and what a CSV shares with a spreadsheet: a header near the top, and rows under it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO

from interp.errors import InterpError, counted, warn
from interp.inputs import limits
from interp.inputs.rows import ColumnMatcher, Row, column_key
from interp.inputs.text_files import SPREADSHEET, blocks_of, encoding_of, lines_of, open_text

TITLE_ROWS = 20
"""How far down a file the header may be."""
_TOP_CHARACTERS = 1 << 20
_TOTAL = ("total", "totals", "grand_total", "sum")

Cells = tuple[str, list[str]]
"""Where a row is, and its cells."""


def csv_rows(path: Path, matcher: ColumnMatcher, encoding: str | None = None) -> Iterator[Row]:
    """The separator is the one that gives a header."""
    encoding = encoding or encoding_of(path, SPREADSHEET)
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        top = "".join(blocks_of(io.StringIO(file.read(_TOP_CHARACTERS)), path))
    separators = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    headers = {s: find_header(csv.reader(io.StringIO(top), delimiter=s), matcher) for s in separators}
    separator = max(headers, key=lambda s: (headers[s][0], -headers[s][1]))
    score, skipped = headers[separator]
    if not score:
        first = top.strip().partition("\n")[0]
        detail = f"Its first row should name the columns ({', '.join(matcher.columns)}), but is {first[:80]!r}."
        raise matcher.no_column(str(path), matcher.required, detail)
    return rows_under_header(lambda: islice(_cells(path, encoding, separator), skipped, None), matcher, separator)


def line_rows(path: Path, matcher: ColumnMatcher) -> Iterator[Row]:
    """Plain text: each line that is not blank is a row. Excel saves tables as `.txt` too, with a header."""
    encoding = encoding_of(path, SPREADSHEET)
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines_of(file, path), 1):
            if number == 1 and _is_header(line[:_TOP_CHARACTERS], matcher):
                yield from csv_rows(path, matcher, encoding)
                return
            if number == 1 and matcher.score([line]):
                warn(f"{path} is plain text, so its first line, {line.strip()!r}, is a row. If a header, delete it.")
            if (text := line.removesuffix("\n").lstrip("\ufeff")).strip():
                yield matcher.from_record(text, f"{path}, line {number}")


def _is_header(line: str, matcher: ColumnMatcher) -> bool:
    return matcher.score(re.split("[,;|\t]", line)) > ("\t" not in line.strip())


def find_header(rows: Iterable[Sequence[str]], matcher: ColumnMatcher) -> tuple[int, int]:
    """How many wanted columns the header names (0 if there is none), and how many rows come before it.

    A row of data can hold a column's name too, as `How are you?,question` does. So the rows above a header must be
    titles, which stop short of the table's last column, unless it consists of wanted names alone.
    """
    best = (0, 0)
    above: list[Sequence[str]] = []
    for cells in islice(rows, TITLE_ROWS):
        score, width = matcher.score(cells), _width(cells)
        titles = [row for row in above if _width(row)]
        if width == 1:  # no title stops short of one column: it is several words, or an empty row follows it
            titled = all(" " in row[0].strip() for row in titles) or not _width(above[-1])
        else:
            titled = all(_width(row) < width for row in titles) or (score == width and not best[0])
        if score > best[0] and titled:
            best = (score, len(above))
        above.append(cells)
    return best


def rows_under_header(
    read: Callable[[], Iterator[Cells]], matcher: ColumnMatcher, separator: str | None = None
) -> Iterator[Row]:
    """`read` starts at the header. Without a separator the cells are a spreadsheet's, which cannot have slipped."""
    records = read()
    where, header = next(records)
    matcher.check_header(header, where)
    names, keys, width = tuple(header), list(map(column_key, header)), _width(header)
    spaced = separator and width > 1 and all(cell.startswith(" ") for cell in header[1:width])
    # Joined files repeat the header. In a single column, that is a word like any other.
    repeated = header[width - 1].lower() if sum(map(bool, keys)) > 1 else None
    make, last_where, last = matcher.maker(names, where), where, header
    for where, cells in records:
        if not (cells and cells[0].strip()) and not "".join(cells).strip():
            continue
        if len(cells) != width and separator and (len(cells) < width or "".join(cells[width:]).strip()):
            limits.check_columns(len(cells), where)
            raise InterpError(
                f"{where}: {counted(len(cells), 'cell')}, but the header has {width}. Text that contains "
                f'{separator!r} must be in "quotes", and an empty cell still needs its separator.'
            )
        if len(cells) >= width and cells[width - 1].lower() == repeated and list(map(column_key, cells)) == keys:
            continue
        if spaced and all(cell.startswith(" ") for cell in cells[1:width]):
            raise InterpError(
                f"{where}: there is a space after every {separator!r}, in the header too, so it is unclear which "
                "spaces belong to the text. Remove those that do not, starting with the header's."
            )
        last_where, last = where, cells
        yield make(cells, where) if separator else matcher.from_values(names, cells, where)
    _refuse_total(last_where, last, read)


def _refuse_total(where: str, cells: list[str], read: Callable[[], Iterator[Cells]]) -> None:
    """The word alone could be data, so the sum is checked."""
    if not any(column_key(cell).rstrip(":") in _TOTAL for cell in cells):
        return
    for column, total in enumerate(map(_number, cells)):
        above = (_number(row[column]) for place, row in read() if place != where and column < len(row))
        if total and math.isclose(sum(above), total):
            raise InterpError(f"{where} is a row of totals, not an example. Delete it, or if it is one, move it up.")


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if re.fullmatch(r" *-?[0-9]+([.,][0-9]+)? *", cell) else 0.0


def _width(cells: Sequence[str]) -> int:
    """Up to the last cell that is filled in."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _cells(path: Path, encoding: str, separator: str) -> Iterator[Cells]:
    name, line = f"{path}, line ", 1

    def within_limits(blocks: Iterable[str]) -> Iterator[IO[str]]:
        """`csv` limits a cell, but not a row, which can span any number of lines."""
        row, length = line, 0
        for block in blocks:
            row, length = line, (length if row == line else 0) + len(block)
            if length > limits.ROW_CHARACTERS:
                raise limits.too_long(f"{name}{line}")
            yield io.StringIO(block)

    with open_text(path, encoding) as file:
        reader = csv.reader(chain.from_iterable(within_limits(blocks_of(file, path))), delimiter=separator, strict=True)
        try:
            for cells in reader:
                yield f"{name}{line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InterpError(
                f'{path}, line {line}: a quote is not closed properly ({error}). Inside "quotes", write a quote as "".'
            ) from None
