"""Reads labelled rows: the cells and columns that hold a class label, a name, a group or a side of a split."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal

from interp.errors import InterpError
from interp.inputs.rows import Row

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")
_SPELLINGS = (("train", "training", "fit"), ("validation", "valid", "val", "dev"), ("test",))

_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")


def read_label(value: Any, where: str) -> int | str:
    """1 for `TRUE`, `yes`, `"1"` or `1.0`, and 0 for their opposites; any other whole number as an int; and
    a class's name, such as `"cat"`, `"NA"` or `"007"`, without the spaces around it."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    text = value.strip() if isinstance(value, str) else None
    if value is None or text == "" or (isinstance(value, float) and value != value):
        raise InterpError(f"{where}: 'label' is missing or empty.")
    if text in _ERRORS:
        raise InterpError(f"{where}: the label is the spreadsheet error {text}.")
    if text is not None:
        if not (number := re.fullmatch(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:\.([0-9]+)|,(00?))?", text)):
            return _WORDS.get(text.lower(), text)
        if not (number[2] or "").strip("0"):
            return int(number[1])
    elif isinstance(value, Real) and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    raise InterpError(
        f"{where}: the label {value!r:.60} is not a class. Write true or false, a whole number, or a class's name."
    )


def read_name(value: Any) -> str | None:
    """One spelling of a name, whether a table kept it as 7, 7.0 or ' 7'. None for an empty cell."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return None if value is None else unicodedata.normalize("NFC", " ".join(str(value).split())) or None


def read_split(value: Any, where: str) -> Part:
    """A cell of the column `split`."""
    for part, spellings in zip(PARTS, _SPELLINGS, strict=True):
        if (read_name(value) or "").lower() in spellings:
            return part
    raise InterpError(f"{where}: 'split' is train, validation or test, not {value!r:.40}.")


def read_splits(rows: Sequence[Row]) -> list[Part] | None:
    """Each row's `split`, or None if no row has one."""
    names = read_names(rows, "split")
    return None if names is None else [read_split(name, row.where) for name, row in zip(names, rows, strict=True)]


def read_groups(rows: Sequence[Row]) -> list[str] | None:
    """Each row's `group`, or None if no row has one."""
    return read_names(rows, "group", "A row that is related to no other can have a group of its own.")


def read_names(rows: Sequence[Row], column: str, remedy: str = "Fill it in, or drop the column.") -> list[str] | None:
    """Each row's name in an optional column, which is filled in for all rows or for none."""
    names = [read_name(row.values.get(column)) for row in rows]
    if any(names) and None in names:
        raise InterpError(f"{rows[names.index(None)].where} has no {column!r}, though other rows do. {remedy}")
    return [name for name in names if name] or None


def require_columns(rows: Sequence[Row], columns: Iterable[str], why: str = "which every row here needs.") -> None:
    """Refuse the first row that leaves one of these columns empty."""
    for column in columns:
        if lacking := next((row for row in rows if column not in row.values), None):
            raise InterpError(f"{lacking.where} has no {column!r}, {why}")


def text_identity(text: str) -> str:
    """Equal for texts that differ only in case and spacing, which a split counts as copies."""
    return " ".join(text.casefold().split())
