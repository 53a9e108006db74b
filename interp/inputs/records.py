"""The one way in for data: any file, folder or table as a stream of rows."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from interp.errors import InterpError, warn
from interp.inputs.decoding import split_lines, text_pieces
from interp.inputs.folders import SUFFIXES, folder_rows
from interp.inputs.frames import memory_rows, parquet_rows
from interp.inputs.json_files import json_rows
from interp.inputs.media_cells import read_cell
from interp.inputs.rows import Columns, Naming, NoColumnError, Row
from interp.inputs.tables import delimited_rows, starts_a_table
from interp.inputs.workbooks import workbook_rows

_JSON = (".jsonl", ".ndjson", ".json")
_PLAIN = (".txt", ".text", ".md")
# Text is data and is never changed, but these look like ordinary text and tokenise very differently.
_SUSPECTS = {
    "a no-break space": lambda text: "\N{NO-BREAK SPACE}" in text,
    "an accent stored apart from its letter (not NFC)": lambda text: not unicodedata.is_normalized("NFC", text),
}


def read_records(
    source: Any, wanted: Columns, *, columns: Mapping[str, str] | None = None, typos: bool = True
) -> Iterator[Row]:
    """`read_records("data.csv", {"text": ("prompt",), "label": ()})` yields each row as it is read.

    The source is a file (CSV, TSV, JSON, JSON Lines or plain text, gzipped or not; Parquet; xlsx), a folder of
    images or audio, a DataFrame, a Hugging Face `Dataset`, a dict of columns, or an iterable of dicts or texts.
    `columns={"text": "sentence"}` is the user's word on which column is which. With `typos`, a column that is
    passed over, though its name is nearly that of a wanted one, is refused.
    """
    return _checked(source, Naming(wanted, columns, typos))


def first_values(source: Any, columns: Columns) -> dict[str, Any] | None:
    """A look at the first row: None without the first of the columns, and empty if the row cannot be read.

    The reading proper gives the errors and warnings.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            return next(read_records(source, columns, typos=False)).values
        except InterpError as error:
            return None if isinstance(error, NoColumnError) else {}


def _checked(source: Any, naming: Naming) -> Iterator[Row]:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None:
        rows = _with_media(memory_rows(source, naming), None)
    elif os.path.isdir(path):
        rows = folder_rows(path, naming, lambda table: _file_rows(table, naming))
    else:
        rows = _file_rows(path, naming)
    row, suspects = None, dict(_SUSPECTS)
    for row in rows:
        texts = [v for key, v in row.values.items() if isinstance(v, str) and not v.isascii() and key not in SUFFIXES]
        for name in [name for name, holds in suspects.items() if any(map(holds, texts))]:
            warn(f"{row.where} has {name}. It is kept, and gives other tokens than the usual form would.")
            del suspects[name]
        yield row
    if row is None:
        raise InterpError(f"{path or 'The data'} has no rows.")
    if naming.unseen:
        raise naming.no_column(str(path or "The data"), min(naming.unseen), "No row has it.")


def _file_rows(path: Path, naming: Naming) -> Iterator[Row]:
    signature = b""
    if os.path.isfile(path) and os.access(path, os.R_OK):  # a pipe can be read only once
        with path.open("rb") as file:
            signature = file.read(4)
    reader = {b"PAR1": parquet_rows, b"PK\x03\x04": workbook_rows}.get(signature, _text_rows)
    return _with_media(reader(path, naming), path)


def _with_media(rows: Iterator[Row], table: Path | None) -> Iterator[Row]:
    for row in rows:
        for kind in SUFFIXES.keys() & row.values.keys():
            row.values[kind] = read_cell(kind, row.values[kind], table, row.where)
        yield row


def _text_rows(path: Path, naming: Naming) -> Iterator[Row]:
    pieces = text_pieces(path)
    start = next(pieces)
    pieces = chain([start], pieces)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', start):
        return json_rows(pieces, path, naming)
    lines = split_lines(pieces, path)
    if suffix in _PLAIN and not starts_a_table(start.lstrip().partition("\n")[0], naming):
        return _line_rows(lines, path, naming)
    return delimited_rows(lines, path, naming)


def _line_rows(lines: Iterator[str], path: Path, naming: Naming) -> Iterator[Row]:
    """Plain text: each line that is not blank is a row."""
    for number, line in enumerate(lines, 1):
        if number == 1 and naming.score([line]):
            warn(f"{path} is plain text, so its first line, {line.strip()!r}, is a row. If it is a header, delete it.")
        if text := line.removesuffix("\n").lstrip("\ufeff") if line.strip() else "":
            yield naming.from_record(text, f"{path}, line {number}")
