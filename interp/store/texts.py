"""Rows of text as a store's entries: tokenised once, checked, and cut only if the user asks."""

from collections.abc import Iterator
from dataclasses import replace

from interp.engine import Model, Prompt, Tokenized, locate, token_windows
from interp.engine.positions import is_single
from interp.errors import InterpError, located
from interp.inputs import Row
from interp.store.config import Item, StoreConfig
from interp.store.index import Entry


class TextEntries:
    """Turns rows of text into a store's entries."""

    def __init__(self, model: Model, store_config: StoreConfig) -> None:
        self._store_config, context = store_config, model.vocabulary.context
        self._vocabulary = replace(model.vocabulary, context=None)
        if store_config.max_tokens is not None and context is not None and store_config.max_tokens > context:
            raise InterpError(
                f"`max_tokens` is {store_config.max_tokens:,}, but this model's context holds {context:,}."
            )
        self._limit = store_config.max_tokens or context
        self.cut = 0
        """How many rows were truncated or split."""

    def entries(self, number: int, row: Row) -> Iterator[tuple[Entry, int]]:
        """Each with the number of its positions that are kept."""
        with located(row.where):
            (prompt,) = self._vocabulary.tokenize([Prompt(row.values["text"], spans=row.values.get("spans", {}))])
            whole = Entry(number, row.values | row.others, 0, prompt.ids, dict(prompt.spans))
            fits = self._limit is None or len(prompt) <= self._limit
            for entry in [whole] if fits else self._windows(whole, prompt):
                yield entry, self._kept(entry)

    def _windows(self, whole: Entry, prompt: Tokenized) -> Iterator[Entry]:
        """Each gets the special tokens, such as a BOS, that the tokenizer put around the whole."""
        assert self._limit is not None
        if self._store_config.too_long == "refuse":
            limit = "`max_tokens` is" if self._store_config.max_tokens else "this model's context holds"
            raise InterpError(
                f"the text {prompt} has {len(prompt):,} tokens, but {limit} {self._limit:,}. Keep the start of such "
                "rows with --too-long truncate, or split them with --too-long windows (in Python, too_long=)."
            )
        self.cut += 1
        before, body, after = ([], prompt.ids, []) if prompt.text is None else self._vocabulary.unframed(prompt.ids)
        room = self._limit - len(before) - len(after)
        if room < 1:
            raise InterpError(f"max_tokens={self._limit} leaves no room beside the tokenizer's special tokens.")
        for start, ids in token_windows(body if self._store_config.too_long == "windows" else body[:room], room):
            spans = {
                name: [position - start for position in span]
                for name, span in whole.spans.items()
                if start <= span[0] - len(before) and span[-1] - len(before) < start + room
            }
            text = ids if prompt.text is None else self._vocabulary.decode(ids, after=body[max(start - 4, 0) : start])
            columns = {name: value for name, value in whole.columns.items() if name != "spans"} | {"text": text}
            yield Entry(whole.row, columns, start, [*before, *ids, *after], spans)

    def _kept(self, entry: Entry) -> int:
        at = self._store_config.at
        count = len(entry.token_ids if at is None else locate(at, len(entry.token_ids), entry.spans, "this row"))
        if is_single(at) and count > 1 and self._store_config.pool is None:
            raise InterpError(
                f"the span {at!r} is {count} tokens. Give at=[{at!r}] to keep them all, or at='{at}[-1]' for one."
            )
        return count


def text_item(entry: Entry) -> Item:
    return entry.row, Tokenized(Prompt(entry.token_ids), entry.token_ids, None, entry.spans)
