"""JSON a value at a time: objects one after another, however they are spread over lines, or arrays of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interp.errors import InterpError
from interp.inputs import limits
from interp.inputs.rows import Naming, Row

_GAP = re.compile(r"[\s,\ufeff]*")
_LONGEST_WORD = 16
"""An error this near the end of what has been read may be a literal or an escape that was cut in two."""


def json_rows(pieces: Iterator[str], path: Path, naming: Naming) -> Iterator[Row]:
    reader = _Reader(pieces, path)
    item: int | None = None  # counts inside an array
    is_first = True
    while character := reader.peek():
        if character == ("[" if item is None else "]"):
            reader.advance(reader.index + 1)
            item = 0 if item is None else None
            continue
        where = f"{path}, line {reader.line}"
        if item is not None:
            item += 1
            where += f", item {item}"
        value = reader.value(where)
        if is_first and item is None and not reader.peek() and (records := _records_inside(value, naming)):
            yield from (naming.from_record(record, f"{path}, item {i}") for i, record in enumerate(records, 1))
        else:
            yield naming.from_record(value, where)
        is_first = False
    if item is not None:
        raise InterpError(f"{path}, line {reader.line}: not valid JSON (the array is never closed). Is it cut short?")


def _records_inside(value: Any, naming: Naming) -> list[Any]:
    """Where a file's only object is a whole table: by columns, as pandas saves it, or as `{"data": [...]}`."""
    if not isinstance(value, dict):
        return []
    if not naming.score(value):
        lists = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
        return lists[0] if len(lists) == 1 and "role" not in lists[0][0] else []
    main = next(column for name, column in value.items() if naming.score([name]))
    # A row's own text can be a list too, but of ids or messages.
    if not isinstance(main, dict) and not (isinstance(main, list) and all(isinstance(cell, str) for cell in main)):
        return []
    columns: dict[str, Any] = {name: column for name, column in value.items() if type(column) is type(main)}
    if isinstance(main, dict):
        places = dict.fromkeys(place for column in columns.values() for place in column)
        return [{name: column.get(place) for name, column in columns.items()} for place in places]
    if any(len(column) != len(main) for column in columns.values()):
        return []
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


class _Reader:
    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text, self.index, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a separator; empty at the end."""
        while True:
            self.advance(_GAP.match(self._text, self.index).end())  # type: ignore[union-attr]
            if self.index < len(self._text) or not self._read_more():
                return self._text[self.index : self.index + 1]

    def advance(self, index: int) -> None:
        self.line += self._text.count("\n", self.index, index)
        self.index = index

    def value(self, where: str) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.index)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self.index, error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if cut and len(self._text) - self.index > limits.ROW_CHARACTERS:
                    raise limits.too_long(where) from None
                if not (cut and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InterpError(f"{self._path}, line {line}: not valid JSON ({cause}).") from None
            except RecursionError:
                raise limits.too_deep(where) from None
            except ValueError as error:
                raise InterpError(f"{where}: {error}.") from None
            else:
                if end - self.index > limits.ROW_CHARACTERS:
                    raise limits.too_long(where)
                if sum(self._text.count(bracket, self.index, end) for bracket in "[{") > limits.NESTING:
                    limits.check_nesting(value, where)
                self.advance(end)
                return value

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that a long row is parsed only a few times."""
        parts, added = [self._text[self.index :]], 0
        for piece in self._pieces:
            parts.append(piece)
            if (added := added + len(piece)) > len(parts[0]):
                break
        self._text, self.index = "".join(parts), 0
        return added > 0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*record, None], strict=False) if key != kept)
        raise ValueError(f"the key {repeated!r} appears twice")
    return record
