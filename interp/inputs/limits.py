"""How large one row may be. Files are streamed, so the number of rows has no limit."""

from typing import Any

from interp.errors import InterpError

ROW_CHARACTERS = 32_000_000
"""About ten times *War and Peace*."""
COLUMNS = 20_000
NESTING = 64
WORKBOOK_BYTES = 2_000_000_000
"""Of an xlsx file once unpacked: its strings must be held in memory."""


def too_long(where: str) -> InterpError:
    return InterpError(
        f"{where}: one row is longer than the limit of {ROW_CHARACTERS:,} characters. Put each document in a row "
        "of its own, as in JSON Lines."
    )


def too_deep(where: str) -> InterpError:
    return InterpError(f"{where}: lists and objects are nested deeper than the limit of {NESTING} levels.")


def check_columns(count: int, where: str) -> None:
    if count > COLUMNS:
        raise InterpError(f"{where}: {count:,} columns are more than the limit of {COLUMNS:,}.")


def check_nesting(value: Any, where: str) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        if not (nested := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [part for item in nested for part in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)
