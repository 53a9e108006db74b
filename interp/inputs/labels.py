"""A class label, however it is spelt."""

import re
from numbers import Real
from typing import Any

from interp.errors import InterpError

# Spreadsheets translate TRUE and FALSE when they save a CSV.
_WORDS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1) | dict.fromkeys(
    ("false", "no", "falsch", "faux", "falso"), 0
)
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
