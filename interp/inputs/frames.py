"""Tables whose columns have names and types already: Parquet files, and whatever is in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from interp.errors import InterpError, first_line
from interp.inputs.rows import ColumnMatcher, Row

_ROWS_AT_ONCE = 256


def parquet_rows(path: Path, matcher: ColumnMatcher) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            yield from _rows(file.schema_arrow.names, _arrow_cells(batches), matcher, str(path), first=1)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InterpError(f"{path} is a Parquet file that is damaged or cut short ({first_line(error)}).") from None


def memory_rows(source: Any, matcher: ColumnMatcher) -> Iterator[Row]:
    """From a DataFrame, an Arrow table, a dict of columns, a `Dataset`, or any iterable of dicts or texts."""
    if hasattr(source, "itertuples"):
        return _rows(list(source.columns), _frame_cells(source), matcher, "The DataFrame")
    if hasattr(source, "to_batches"):
        return _rows(source.column_names, _arrow_cells(source.to_batches(_ROWS_AT_ONCE)), matcher, "The table")
    if hasattr(source, "iter_rows"):  # Polars
        return _rows(source.columns, source.iter_rows(), matcher, "The DataFrame")
    if isinstance(source, Mapping):
        return _rows(list(source), zip(*_columns(source), strict=True), matcher, "The dict")
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InterpError(
            f"Data is a file, a folder, a DataFrame, a Dataset or a list of dicts, not a {type(source).__name__}."
        )
    for name, feature in (getattr(source, "features", None) or {}).items():
        if type(feature).__name__ == "Audio":  # `datasets` would need FFmpeg to decode it
            source = source.cast_column(name, replace(feature, decode=False))  # type: ignore[attr-defined]
    return (matcher.from_record(record, f"row {i}") for i, record in enumerate(source) if not _is_empty(record))


def _rows(header: list[Any], rows: Iterable[Any], matcher: ColumnMatcher, name: str, first: int = 0) -> Iterator[Row]:
    """A file's rows count from 1, and Python's from 0."""
    matcher.check_header(header, name)
    names = tuple(header)
    for number, cells in enumerate(rows, first):
        if not all(map(_is_empty, cells)):
            yield matcher.from_values(names, cells, f"{name}, row {number}" if first else f"row {number}")


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, str) and not value)


def _arrow_cells(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _frame_cells(frame: Any) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = frame.iloc[start : start + _ROWS_AT_ONCE]
        yield from part.astype(object).where(part.notna(), None).itertuples(index=False, name=None)


def _columns(source: Mapping[Any, Any]) -> list[Any]:
    columns = list(source.values())
    if columns and all(hasattr(column, "features") for column in columns):
        raise InterpError(f"This holds several splits. Choose one, as in data[{str(next(iter(source)))!r}].")
    lengths = {len(c) if isinstance(c, Sized) and not isinstance(c, str | Mapping) else None for c in columns}
    if len(lengths) > 1 or None in lengths:
        raise InterpError("A dict of data maps each column to a list, all of one length. Put a single row in a list.")
    return [column.tolist() if getattr(column, "ndim", 0) == 1 else column for column in columns]
