"""Reads any file, folder or table as a stream of rows. A file's suffix chooses its reader."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from interp.errors import InterpError, warn
from interp.inputs.folders import SUFFIXES, folder_rows
from interp.inputs.frames import memory_rows, parquet_rows
from interp.inputs.json_files import json_rows
from interp.inputs.media_cells import with_media
from interp.inputs.rows import ColumnMatcher, Columns, Row
from interp.inputs.tables import csv_rows, line_rows
from interp.inputs.token_cells import with_tokens
from interp.inputs.workbooks import workbook_rows

_READERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
    **dict.fromkeys((".txt", ".text", ".md"), line_rows),
    **dict.fromkeys((".parquet", ".pq"), parquet_rows),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook_rows),
}
"""Any other file is read as CSV, which needs a header, so that nothing else can pass for one."""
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
    return _checked(source, ColumnMatcher(wanted, columns, typos))


def _checked(source: Any, matcher: ColumnMatcher) -> Iterator[Row]:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None:
        rows = _with_cells(memory_rows(source, matcher), matcher, None, typed=True)
    elif os.path.isdir(path):
        rows = folder_rows(path, matcher, lambda table: _file_rows(table, matcher))
    else:
        rows = _file_rows(path, matcher)
    row, suspects = None, dict(_SUSPECTS)
    for row in rows:
        for column, text in row.values.items():
            if type(text) is str and not text.isascii() and column not in SUFFIXES:
                for name in [name for name, holds in suspects.items() if holds(text)]:
                    warn(f"{row.where} has {name}. It is kept, and gives other tokens than the usual form would.")
                    del suspects[name]
        yield row
    if row is None:
        raise InterpError(f"{path or 'The data'} has no rows.")
    if matcher.unseen:
        raise matcher.no_column(str(path or "The data"), min(matcher.unseen), "No row has it.")


def _file_rows(path: Path, matcher: ColumnMatcher) -> Iterator[Row]:
    if not os.path.isfile(path):
        cause = "it is a pipe or a device. Save it in a file first" if os.path.exists(path) else "No such file"
        raise InterpError(f"Cannot read {path}: {cause}.")
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix, csv_rows)
    return _with_cells(reader(path, matcher), matcher, path, typed=reader in (json_rows, parquet_rows))


def _with_cells(rows: Iterator[Row], matcher: ColumnMatcher, table: Path | None, typed: bool) -> Iterator[Row]:
    """`typed` says whether the source can hold lists and numbers, or only text."""
    if SUFFIXES.keys() & matcher.columns.keys():
        rows = (with_media(row, table) for row in rows)
    return rows if matcher.required in SUFFIXES and "text" not in matcher.columns else with_tokens(rows, typed)
