"""Which tokens a bridge is being fed. A hook sees only a tensor, so the prompts are stated, and checked here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp.engine import Edit, Feed, Tokenized, locate
from interp.engine.runtime.feed import BatchKey
from interp.errors import InterpError, warn


class BridgePasses:
    """Follows a bridge's passes, and checks their tokens against the stated prompts."""

    def __init__(self, prompts: Sequence[Tokenized], pad_id: int | None, window: int | None) -> None:
        self._prompts, self._pad_id, self.window = prompts, pad_id, window
        self._batch = BatchKey()
        self.feed: Feed | None = None

    def check(self, edit: Edit) -> None:
        """A hook cannot tell when a call is over, so a position that may never be fed is pointed out now."""
        for prompt in self._prompts if edit.at is not None else ():
            assert edit.at is not None
            last = max(locate(edit.at, len(prompt), prompt.spans, f"the prompt {prompt}", max_new_tokens=None))
            if last >= len(prompt) and edit.tokens != "generated":
                warn(f"{edit!r} names position {last}, past the end of {prompt}: only generation can reach it.")
                return

    def see_tokens(self, ids: Tensor, hook: Any) -> None:
        """A pass holds the prompts and perhaps more tokens, or one token a row that continues the last pass."""
        if ids.ndim != 2:
            raise InterpError("These hooks need the batch axis: run without `remove_batch_dim`.")
        real = self._find_prompts(ids)
        if real is not None:
            self._batch = BatchKey()
        elif self.feed is not None and ids.shape == (len(self._prompts), 1):
            real = torch.nn.functional.pad(self.feed.key_positions >= 0, (0, 1), value=True)
        else:
            self.feed = None
            raise InterpError(
                f"The bridge was fed other tokens than the `prompts` that these hooks were made for: its first row is "
                f"{ids[0].tolist()!r:.80}, and the first prompt {self._prompts[0].ids!r:.80}. Give both the same "
                "prompts, in the same order, and the same `prepend_bos`."
            )
        lengths = torch.tensor([len(prompt) for prompt in self._prompts])
        self.feed = Feed.from_mask(real, ids.shape[1], lengths, prompts=self._prompts, batch=self._batch)

    def see_pattern(self, pattern: Tensor, hook: Any) -> None:
        """The number of keys shows whether the cache holds what `see_tokens` took it to."""
        if self.feed is None:
            return
        keys, expected = pattern.shape[-1], self.feed.key_positions.shape[1]
        if keys != expected and not (self.window and self.window <= keys < expected):
            self.feed = None
            raise InterpError(
                f"This pass attends to {keys} tokens, where these hooks' `prompts` lead to {expected}. Run them on "
                "those prompts, or on what `generate` adds to them."
            )

    def _find_prompts(self, ids: Tensor) -> Tensor | None:
        """The mask of real tokens, on whichever side the prompts were padded."""
        if len(ids) != len(self._prompts):
            return None
        rows = ids.tolist()
        width = max(map(len, self._prompts))
        for left in (False, True):
            starts = [width - len(prompt) if left else 0 for prompt in self._prompts]
            laid = [
                [self._pad_id] * start + prompt.ids + [self._pad_id] * (width - start - len(prompt))
                for prompt, start in zip(self._prompts, starts, strict=True)
            ]
            if all(row[:width] == expected for row, expected in zip(rows, laid, strict=True)):
                real = torch.ones(ids.shape, dtype=torch.bool)
                for row, prompt, start in zip(real, self._prompts, starts, strict=True):
                    row[:start] = row[start + len(prompt) : width] = False
                return real
        return None
