"""JSON a value at a time: objects one after another, an array of them, or one object that is a whole table."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from interp.errors import InterpError
from interp.inputs import limits
from interp.inputs.rows import ColumnMatcher, Row
from interp.inputs.text_files import UNICODE, encoding_of, open_text

_BETWEEN = re.compile(r"[\s\ufeff\[\],]*")
_IN_ARRAY = {(False, ""): False, (False, "["): True, (True, ","): True, (True, "]"): False, (True, "]["): True}
"""From whether a row is in an array, and the marks that follow it, to whether the next is. Other marks are not JSON."""
_PIECE = 1 << 18


def json_rows(path: Path, matcher: ColumnMatcher) -> Iterator[Row]:
    with open_text(path, encoding_of(path, UNICODE)) as file:
        values = _values(file, path)
        top = list(islice(values, 2))
        if len(top) == 1 and (records := _records_inside(top[0][1], matcher)):
            top = [(f"{path}, item {i}", record) for i, record in enumerate(records, 1)]
        yield from (matcher.from_record(value, where) for where, value in chain(top, values))


def _values(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Where each row is, and its value. `json.load` would need the whole file in memory."""
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
    text, end, line, count, in_array = "", 0, 1, 0, False
    while True:
        gap = _BETWEEN.match(text, end)[0]  # type: ignore[index]
        start, marks = end + len(gap), re.sub(r"[\s\ufeff]", "", gap)
        own_line, follows = line + gap.count("\n"), _IN_ARRAY.get((in_array, marks))
        where = f"{path}, line {own_line}" + (f", item {count + 1}" if follows else "")
        if marks.count("[") > limits.NESTING:
            raise limits.too_deep(where)
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos > len(text) - len("-Infinity"):  # it may go on
                if (held := len(text) - end) >= limits.ROW_CHARACTERS:
                    raise limits.too_long(where) from None
                if more := file.read(min(max(held, _PIECE), limits.ROW_CHARACTERS - held)):
                    text, end = text[end:] + more, 0
                    continue
            if start == len(text) and (follows is False or (marks, count) == ("[]", 0)):
                return
            own_line += text.count("\n", start, error.pos)
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            hint = " Is it cut short?" if error.pos >= len(text) else ""
            raise InterpError(f"{path}, line {own_line}: not valid JSON ({cause}).{hint}") from None
        except RecursionError:
            raise limits.too_deep(where) from None
        except ValueError as error:
            raise InterpError(f"{where}: {error}.") from None
        if follows is None:
            raise InterpError(
                f"{where}: not valid JSON, or not a list of objects (before it comes {marks or 'no comma'!s:.20})."
            )
        if text.count("[", start, end) + text.count("{", start, end) > limits.NESTING:
            limits.check_nesting(value, where)
        line, count, in_array = own_line + text.count("\n", start, end), count + 1, follows
        yield where, value


def _records_inside(value: Any, matcher: ColumnMatcher) -> list[Any]:
    """Where a file's only object is a table: as `{"data": [...]}`, or by columns, as pandas and tokenizers save it."""
    if not isinstance(value, dict):
        return []
    tables = {name: part for name, part in value.items() if _is_list_of(part, dict) and matcher.score(part[0])}
    tables = {name: part for name, part in tables.items() if "role" not in part[0]}  # that is one row's chat
    if "data" in tables or not matcher.score(value):
        return tables.get("data") or (next(iter(tables.values())) if len(tables) == 1 else [])
    main = next(column for name, column in value.items() if matcher.score([name]))
    if isinstance(main, dict):
        columns = {name: column for name, column in value.items() if isinstance(column, dict)}
    elif _is_list_of(main, str | list):  # a row's own text can be a list too, but of ids or messages
        columns = {n: dict(enumerate(c)) for n, c in value.items() if isinstance(c, list) and len(c) == len(main)}
    else:
        return []
    if odd := [name for name in value if name not in columns and matcher.knows(name)]:
        raise InterpError(f"This JSON table is saved by columns, but {odd[0]!r} has no value for each row.")
    places = dict.fromkeys(place for column in columns.values() for place in column)
    return [{name: column.get(place) for name, column in columns.items()} for place in places]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*record, None], strict=False) if key != kept)
        raise ValueError(f"the key {repeated!r} appears twice")
    return record
