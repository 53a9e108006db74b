"""A store's table: each row's own columns and token ids, with one Parquet row group for each shard."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from uuid import UUID

from interp.errors import InterpError
from interp.inputs import limits
from interp.store.plain import to_plain

if TYPE_CHECKING:
    import pandas

OURS = ("_row", "_start", "_token_ids", "_spans")
_AS_JSON = {b"encoding": b"json"}


@dataclass(frozen=True)
class Entry:
    """One row of a store."""

    row: int
    """Which of the data's rows it is, or is a window of."""
    columns: dict[str, Any]
    start: int = 0
    """How many of that row's tokens come before this window."""
    token_ids: list[int] = field(default_factory=list)
    spans: dict[str, list[int]] = field(default_factory=dict)


class IndexDraft:
    """Entries wait in a scratch file, because a column's type is known only after the last."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._kinds = scratch, dict[str, set[str]]()
        self.digest = hashlib.sha256()

    def add(self, entry: Entry, where: str, content: tuple[str, str] | None = None) -> None:
        """`content` is the column that names a picture or sound, and its checksum, which stands for the name."""
        columns = {f"{name}_2" if name in OURS else name: _plain(value) for name, value in entry.columns.items()}
        for name, value in columns.items():
            self._kinds.setdefault(name, set()).add(_kind(value))
        if len(self._kinds) > limits.COLUMNS:
            raise InterpError(f"{where}: by here the rows have more than the limit of {limits.COLUMNS:,} columns.")
        ours = [entry.row, entry.start, entry.token_ids, json.dumps(entry.spans) if entry.spans else None]
        line = json.dumps([columns, ours]).encode() + b"\n"
        self._scratch.write(line)
        self.digest.update(line if content is None else json.dumps([columns | dict([content]), ours]).encode())

    @property
    def bytes(self) -> int:
        """More than the index will take."""
        return self._scratch.tell()

    def write(self, path: Path, shard_rows: Sequence[int]) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        simple = {"str": pa.string(), "bool": pa.bool_(), "int": pa.int64(), "float": pa.float64()}
        kinds = {name: _common(found) for name, found in self._kinds.items()}
        fields = [
            pa.field(name, simple[kind]) if kind in simple else pa.field(name, pa.string(), metadata=_AS_JSON)
            for name, kind in kinds.items()
        ]
        schema = pa.schema(
            [*fields, *zip(OURS, (pa.int64(), pa.int64(), pa.list_(pa.int32()), pa.string()), strict=True)]
        )
        self._scratch.seek(0)
        with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, write_statistics=False) as writer:
            for count in shard_rows:
                records = [
                    {name: value if kinds[name] in simple else json.dumps(value) for name, value in columns.items()}
                    | dict(zip(OURS, ours, strict=True))
                    for columns, ours in map(json.loads, islice(self._scratch, count))
                ]
                writer.write_table(pa.Table.from_pylist(records, schema), row_group_size=count)


def read_entries(path: Path, shards: Sequence[int]) -> Iterator[list[Entry]]:
    """The entries of each of these shards, without their own columns."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for shard in shards:
            yield [
                Entry(found["_row"], {}, found["_start"], found["_token_ids"], json.loads(found["_spans"] or "{}"))
                for found in file.read_row_group(shard, OURS, use_threads=False).to_pylist()
            ]


def read_columns(path: Path, ours: Sequence[str] = (), first: int | None = None) -> "pandas.DataFrame":
    """The rows' own columns, and then these of ours; of all rows or the `first` few."""
    import pandas
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        names = [*(name for name in file.schema_arrow.names if name not in OURS), *ours]
        table = file.read(names) if first is None else next(file.iter_batches(first, columns=names))
    frame = table.to_pandas(integer_object_nulls=True)
    for column in (column for column in table.schema if column.metadata == _AS_JSON):
        values = [json.loads(text or "null") for text in table[column.name].to_pylist()]
        frame[column.name] = pandas.Series(values, dtype=object)
    return frame


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return str(value) if isinstance(value, Decimal | UUID) else to_plain(value)


def _kind(value: Any) -> str:
    if isinstance(value, str):  # Parquet cannot hold half of a surrogate pair, which JSON can
        return "str" if value.isascii() or value.encode(errors="ignore").decode() == value else "json"
    if isinstance(value, int) and not isinstance(value, bool):
        return "int" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "json"
    return "bool" if isinstance(value, bool) else "float" if isinstance(value, float) else "json"


def _common(kinds: set[str]) -> str:
    """The type that holds every value of a column unchanged."""
    if kinds <= {"int", "long"}:
        return "int"
    return "float" if kinds <= {"int", "float"} else min(kinds) if len(kinds) == 1 else "json"
