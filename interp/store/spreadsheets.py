"""CSV in which no cell can become a formula."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# A spreadsheet may trim a cell, fold full-width signs, or split the line at another separator than ours.
_FORMULA_START = re.compile(
    r'(?:^|(?<=[;\t\r\n]))(?=[\s"\x00-\x1f\ufeff\u200b]{0,64}[-=+@\uff1d\uff0b\uff0d\uff20]|\s{65})'
)


def safe_csv(records: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> bytes:
    """UTF-8 with a BOM, which Excel needs. Text that could start a formula gets an apostrophe before it."""
    records = list(records)
    columns = list(dict.fromkeys(key for record in records for key in record)) if columns is None else columns
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _cell(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | tuple | dict) else str(value)
    return _FORMULA_START.sub("'", text)
