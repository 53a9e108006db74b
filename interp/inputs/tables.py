"""CSV and JSON Lines as rows of named values. Text is never trimmed or converted."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from interp.errors import InterpError, suggest, warn
from interp.inputs.decoding import read_text

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
"""How far down a file the header may be."""

Columns = Mapping[str, Sequence[str]]
"""Each wanted column with the other names that it goes by. The first is required."""


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    """The wanted columns that are filled in."""
    where: str
    """File and line, for messages."""


def read_rows(path: Path, columns: Columns) -> list[Row]:
    text = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\[?\s*\{\s*"', text)
    rows = list(_json_rows(text, path, columns) if is_json else _csv_rows(text, path, columns))
    if not rows:
        raise InterpError(f"{path} has no rows.")
    _warn_of_look_alikes(rows)
    return rows


def as_row(record: Any, where: str, columns: Columns) -> Row:
    """A row from a mapping of names to values."""
    if not isinstance(record, Mapping):
        raise InterpError(f"{where}: expected an object with {next(iter(columns))!r}, not {record!r:.60}.")
    return _row(_match(list(record), where, columns), list(record.values()), where, columns)


def _warn_of_look_alikes(rows: list[Row]) -> None:
    """Text is data and is never changed, but these look like ordinary text and tokenise very differently."""
    texts = [(row, value) for row in rows for value in row.values.values() if isinstance(value, str)]
    suspects = {
        "a no-break space": lambda text: "\N{NO-BREAK SPACE}" in text,
        "an accent stored apart from its letter (not NFC)": lambda text: not unicodedata.is_normalized("NFC", text),
    }
    for name, holds in suspects.items():
        if row := next((row for row, text in texts if holds(text)), None):
            warn(f"{row.where} has {name}. It is kept, and gives other tokens than the usual form would.")


def _row(names: Sequence[str | None], cells: Sequence[Any], where: str, columns: Columns) -> Row:
    values = {name: cell for name, cell in zip(names, cells, strict=False) if name and not _is_blank(cell)}
    if (required := next(iter(columns))) not in values:
        raise InterpError(f"{where}: {required!r} is missing or empty.")
    return Row(values, where)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)


def _key(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip('"').lower())


def _match(header: Sequence[Any], where: str, columns: Columns) -> list[str | None]:
    """The wanted column that each header cell is. Others are passed over, unless they look like a typo."""
    keys = [_key(cell) for cell in header]
    known = {alias: name for name, others in columns.items() for alias in ([name] if name in keys else others)}
    names = [known.get(key) for key in keys]
    # A name of two words is close to too many others (`corrupt_spans` to `corrupt_answer`).
    absent = [name for name in columns if name not in names and "_" not in name]
    for cell, key, name in zip(header, keys, names, strict=True):
        if name is not None and names.count(name) > 1:
            raise InterpError(f"{where}: the column {name!r} appears twice.")
        if name is None and (hint := suggest(key, absent, cutoff=0.75)):
            raise InterpError(f"{where}: the column {cell!r} would be ignored.{hint} If not, rename it.")
    return names


def _json_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    """Objects one after another, however they are spread over lines, or one array of them."""
    decoder, gap = json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"[\s,\ufeff]*")
    index, line = 0, 1
    while (start := gap.match(text, index).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", index, start)
        try:
            value, index = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InterpError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError) as error:
            raise InterpError(f"{path}, line {line}: {error}.") from None
        if isinstance(value, list):
            yield from (as_row(item, f"{path}, item {i}", columns) for i, item in enumerate(value, 1))
        else:
            yield as_row(value, f"{path}, line {line}", columns)
        line += text.count("\n", start, index)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return record


def _csv_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    delimiter, skipped = _find_header(text, path, columns)
    records = islice(_records(text, delimiter, path), skipped, None)
    where, header = next(records)
    names = _match(header, where, columns)
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:width])
    for where, cells in records:
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InterpError(
                f"{where}: {len(cells)} cells, but the header has {width}. Text that contains {delimiter!r} "
                'must be in "quotes", and an empty cell still needs its separator.'
            )
        if spaced and all(cell.startswith(" ") for cell in cells[1:width]):
            raise InterpError(
                f"{where}: there is a space after every {delimiter!r}, in the header too, so it is unclear which "
                "spaces belong to the text. Remove those that do not, starting with the header's."
            )
        yield _row(names, cells, where, columns)


def _records(text: str, delimiter: str, path: Path, strict: bool = True) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InterpError(
            f'{path}, line {line}: a quote is not closed properly ({error}). Inside "quotes", write a quote as "".'
        ) from None


def _find_header(text: str, path: Path, columns: Columns) -> tuple[str, int]:
    """The delimiter, and how many rows come before the one that names the most of our columns."""
    required, others = next(iter(columns.items()))
    known = {alias for name, aliases in columns.items() for alias in (name, *aliases)}
    found = []
    for delimiter in _DELIMITERS:
        for index, (_, cells) in enumerate(islice(_records(text, delimiter, path, strict=False), _TITLE_ROWS)):
            if (keys := set(map(_key, cells))) & {required, *others}:
                found.append((len(keys & known), -index, delimiter))
    if not found:
        first = text.lstrip("\n").partition("\n")[0]
        raise InterpError(
            f"{path} has no column {required!r}. Its first row should name the columns ({', '.join(columns)}), "
            f"but is {first[:80]!r}."
        )
    _, index, delimiter = max(found, key=lambda candidate: candidate[:2])
    return delimiter, -index
