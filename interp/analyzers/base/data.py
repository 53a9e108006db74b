"""`Data`: the rows that an analyzer's `fit` is given, from a file, a table or a store."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from interp.engine import Model
from interp.errors import InterpError
from interp.inputs import USUAL_NAMES, Columns, Row, read_records
from interp.store import Store, is_store


class Data:
    """`for row in data:` gives dicts, with the model's input under `text` (or `image`, `audio`).

    `data.rows({"text": (), "label": ("class",)})` names the columns that are wanted, and says where each row is.
    `data.store` is the store, if it is one; its rows are in the store's order.
    """

    def __init__(self, source: Any, columns: Mapping[str, str] | None = None, modality: str = "text") -> None:
        if isinstance(source, str | os.PathLike) and is_store(source):
            source = Store(source)
        if isinstance(source, Iterator):  # it may be read more than once
            source = list(source)
        self.source, self._rename = source, columns
        self.store: Store | None = source if isinstance(source, Store) else None
        modality = modality if self.store is None else self.store.modality
        self._input = modality if modality in USUAL_NAMES else "text"

    @classmethod
    def of(cls, data: Any) -> "Data":
        """For a `fit` that is called directly, with a path or a table."""
        return data if isinstance(data, Data) else cls(data)

    def rows(self, wanted: Columns) -> Iterator[Row]:
        """The first column is required. Those not asked for are in each row's `others`."""
        source = self.source if self.store is None else self.store.rows
        if isinstance(source, list | tuple):  # token ids, chats and prompts stand for themselves, as strings do
            source = [item if isinstance(item, Mapping | None) else {next(iter(wanted)): item} for item in source]
        return read_records(source, wanted, columns=self._rename)

    @property
    def renamed(self) -> set[str]:
        """The columns for which the user gave names of their own."""
        return set(self._rename) if isinstance(self._rename, Mapping) else set()

    @property
    def windows_of(self) -> list[int] | None:
        """For a store of windows, which text each row was cut from. A split must keep a text's windows together."""
        return None if self.store is None or "_row" not in self.store.rows else self.store.rows["_row"].tolist()

    def origin(self, model: Model | None) -> Model | Store:
        """Where the activations come from, for `Artifact.of`. A model beside a store must be the one that made it."""
        if self.store is None:
            return require_model(model, "to read rows that are not in a store")
        if model is not None:
            self.store.check(model)
        return self.store

    def inputs(self) -> list[Any]:
        """What the model reads of each row."""
        return [row[self._input] for row in self]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = {self._input: USUAL_NAMES[self._input]} | {n: () for n in self._rename or () if n != self._input}
        return (row.cells for row in self.rows(columns))

    def __len__(self) -> int:
        return sum(1 for _ in self) if self.store is None else len(self.store)


def require_model(model: Model | None, purpose: str) -> Model:
    """The model, for work that a store's activations are not enough for."""
    if model is None:
        raise InterpError(f"The model is needed {purpose}. Pass it in place of None, or with --model.")
    return model
