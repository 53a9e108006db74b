"""A corpus as batches of windows of tokens, made as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from interp.engine import Model, Prompt, token_windows
from interp.errors import located
from interp.inputs import USUAL_NAMES, read_records

_BATCH_TOKENS = 4096
"""It is fixed, since random examples are drawn batch by batch."""


@dataclass(frozen=True)
class Window:
    """A run of tokens from one row of a corpus."""

    ids: list[int]
    row: int
    """The corpus's row, from 0."""
    offset: int
    """Add this to a position in the window to get the token's index in the row's text."""


class Corpus:
    """Reads a corpus as batches of token windows, up to a limit of tokens."""

    def __init__(self, model: Model, source: Any, width: int, limit: int | None) -> None:
        self._model, self._source, self._width, self._limit = model, source, width, limit
        self.rows = self.tokens = 0
        self.complete = True
        """False once the limit has cut the reading short."""

    def batches(self) -> Iterator[list[Window]]:
        batch: list[Window] = []
        for window in self._windows():
            batch.append(window)
            if len(batch) * self._width >= _BATCH_TOKENS:
                yield batch
                batch = []
        if batch:
            yield batch

    def _windows(self) -> Iterator[Window]:
        before, after = self._model.vocabulary.frame
        step = max(self._width - len(before) - len(after), 1)
        for index, row in enumerate(read_records(self._source, {"text": USUAL_NAMES["text"]})):
            _, ids, _ = self._model.vocabulary.unframed(self._ids(row.values.get("text"), row.where))
            for start, whole in token_windows(ids, step):
                if piece := whole[: None if self._limit is None else self._limit - self.tokens]:
                    self.rows, self.tokens = index + 1, self.tokens + len(piece)
                    yield Window([*before, *piece, *after], index, start - len(before))
                if len(piece) < len(whole):
                    self.complete = False
                    return

    def _ids(self, text: Any, where: str) -> list[int]:
        if text is None or isinstance(text, str):
            return self._model.vocabulary.encode(text or "")
        with located(where):
            return self._model.tokenize(Prompt(text))[0].ids
