"""What is known of each item but its features: its id, a hash of its input, its label and its group."""

import hashlib
import json
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from interp.analyzers.base.data import Data
from interp.errors import InterpError
from interp.inputs import (
    LABEL_COLUMN,
    SPLIT_COLUMNS,
    USUAL_NAMES,
    Columns,
    Row,
    read_label,
    read_name,
    require_columns,
    text_identity,
)
from interp.store import to_plain
from interp.store.media import checksum

COLUMNS: Columns = {"id": ("idx", "ids", "uid"), **LABEL_COLUMN, **SPLIT_COLUMNS, "parent": ()}
_SPARSE = ("parent",)
"""The columns that some rows may leave empty."""


@dataclass(frozen=True)
class Items:
    """The items' columns and input hashes."""

    columns: dict[str, list[str]]
    """Those of `COLUMNS` that the data have."""
    copies: list[Hashable]
    """Equal for items that are the same but for case and spacing."""
    modality: str | None = None
    hashes: list[str] | None = None
    """The SHA-256 of each input; None for a matrix, or a store whose pictures are gone."""
    windows_of: list[int] | None = None
    """For a store of windows, the text that each was cut from."""

    @classmethod
    def of(cls, rows: Sequence[Row], modality: str, windows_of: list[int] | None = None) -> "Items":
        given = {name: [row.values.get(name) for row in rows] for name in COLUMNS}
        columns = checked_columns(given, [row.where for row in rows])
        inputs = [row.values[modality] for row in rows]
        hashes = [_hash(one, modality, row.where) for one, row in zip(inputs, rows, strict=True)]
        copies: list[Hashable] = [
            text_identity(one) if modality == "text" and isinstance(one, str) else own or str(one)
            for one, own in zip(inputs, hashes, strict=True)
        ]
        return cls(columns, copies, modality, hashes if all(hashes) else None, windows_of)

    def take(self, order: Sequence[int]) -> "Items":
        return replace(
            self,
            columns={name: [values[index] for index in order] for name, values in self.columns.items()},
            copies=[self.copies[index] for index in order],
            hashes=self.hashes and [self.hashes[index] for index in order],
            windows_of=self.windows_of and [self.windows_of[index] for index in order],
        )

    def __len__(self) -> int:
        return len(self.copies)


def read_rows(data: Data, modalities: Iterable[str]) -> list[Row]:
    """Every row must have an input of each of these modalities."""
    inputs = {modality: USUAL_NAMES[modality] for modality in modalities}
    rows = list(data.rows({**inputs, **COLUMNS}))
    why = "which one of the models reads. Give each row that column, or capture each model's own data in a store."
    require_columns(rows, inputs, why)
    return rows


def checked_columns(given: Mapping[str, Sequence[Any]], where: Sequence[str]) -> dict[str, list[str]]:
    """As text, so that the id 7 of one file is the id "7" of another."""
    columns = {}
    for name, cells in given.items():
        if all(cell is None for cell in cells):
            continue
        columns[name] = [_text(name, cell, place) for cell, place in zip(cells, where, strict=True)]
        if name not in _SPARSE and "" in columns[name]:
            raise InterpError(
                f"{where[columns[name].index('')]}: {name!r} is missing, though other rows have it. Fill it in, or "
                "drop the column."
            )
    first: dict[str, int] = {}
    for index, own in enumerate(columns.get("id", ())):
        if first.setdefault(own, index) != index:
            raise InterpError(
                f"The id {own!r:.60} appears twice ({where[first[own]]} and {where[index]}). An id names one item; "
                "to keep related items on one side of the split, use a column 'group'."
            )
    return columns


def _text(name: str, cell: Any, where: str) -> str:
    if (text := read_name(cell)) is None:
        return ""
    return str(read_label(cell, where)) if name in ("label", "parent") else text


def _hash(given: Any, modality: str, where: str) -> str:
    """Empty for a file that is not there."""
    if modality == "text":
        text = given if isinstance(given, str) else json.dumps(to_plain(given), sort_keys=True)
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    if isinstance(given, str) and given.startswith("sha256:"):  # as a store names what had no file
        return given.removeprefix("sha256:")
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return checksum(path, where) if path.is_file() else ""
    return checksum(given, where)
