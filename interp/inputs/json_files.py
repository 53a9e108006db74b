"""JSON a value at a time: objects one after another, an array of them, or one object that is a whole table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from interp.errors import InterpError
from interp.inputs import limits
from interp.inputs.rows import Naming, Row
from interp.inputs.text_files import UNICODE, encoding_of, open_text

_GAP = re.compile(r"[\s\ufeff]*")
_PIECE = 1 << 18


def json_rows(path: Path, naming: Naming) -> Iterator[Row]:
    with open_text(path, encoding_of(path, UNICODE)) as file:
        stream, is_first = _Stream(file, path), True
        while start := stream.peek():
            if start == "[":
                yield from (naming.from_record(value, where) for where, value in stream.items())
            else:
                where, value = stream.where, stream.value()
                inside = _records_inside(value, naming) if is_first and not stream.peek() else []
                yield from (naming.from_record(record, f"{path}, item {i}") for i, record in enumerate(inside, 1))
                if not inside:
                    yield naming.from_record(value, where)
            is_first = False


def _records_inside(value: Any, naming: Naming) -> list[Any]:
    """Where a file's only object is a table: as `{"data": [...]}`, or by columns, as pandas and tokenizers save it."""
    if not isinstance(value, dict):
        return []
    tables = {name: part for name, part in value.items() if _is_list_of(part, dict) and naming.score(part[0])}
    tables = {name: part for name, part in tables.items() if "role" not in part[0]}  # that is one row's chat
    if "data" in tables or not naming.score(value):
        return tables.get("data") or (next(iter(tables.values())) if len(tables) == 1 else [])
    main = next(column for name, column in value.items() if naming.score([name]))
    if isinstance(main, dict):
        columns = {name: column for name, column in value.items() if isinstance(column, dict)}
    elif _is_list_of(main, str | list):  # a row's own text can be a list too, but of ids or messages
        columns = {n: dict(enumerate(c)) for n, c in value.items() if isinstance(c, list) and len(c) == len(main)}
    else:
        return []
    if odd := [name for name in value if name not in columns and naming.knows(name)]:
        raise InterpError(f"This JSON table is saved by columns, but {odd[0]!r} has no value for each row.")
    places = dict.fromkeys(place for column in columns.values() for place in column)
    return [{name: column.get(place) for name, column in columns.items()} for place in places]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


class _Stream:
    """`json` parses each value. This holds only the part of the file that it needs."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text, self._index, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._advance(_GAP.match(self._text, self._index).end())  # type: ignore[union-attr]
            if self._index < len(self._text) or not self._read_more():
                return self._text[self._index : self._index + 1]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Of the array that starts here."""
        count, mark = 0, "["
        while mark != "]":
            self._advance(self._index + 1)
            if self.peek() != "]" or count:
                count += 1
                yield f"{self.where}, item {count}", self.value()
            if (mark := self.peek()) not in (",", "]"):
                raise InterpError(f"{self.where}: not valid JSON (expected ',' or ']'). Is it cut short?")
        self._advance(self._index + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._index)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity")
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InterpError(f"{self.where}: not valid JSON ({cause}).") from None
            except RecursionError:
                raise limits.too_deep(self.where) from None
            except ValueError as error:
                raise InterpError(f"{self.where}: {error}.") from None
        if sum(self._text.count(bracket, self._index, end) for bracket in "[{") > limits.NESTING:
            limits.check_nesting(value, self.where)
        self._advance(end)
        return value

    def _advance(self, index: int) -> None:
        self._line += self._text.count("\n", self._index, index)
        self._index = index

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that a long row is parsed only a few times."""
        held = len(self._text) - self._index
        if held >= limits.ROW_CHARACTERS:
            raise limits.too_long(self.where)
        if more := self._file.read(min(max(held, _PIECE), limits.ROW_CHARACTERS - held)):
            self._text, self._index = self._text[self._index :] + more, 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*record, None], strict=False) if key != kept)
        raise ValueError(f"the key {repeated!r} appears twice")
    return record
