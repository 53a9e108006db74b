"""Where the prompt ends in a user's own decoding loop, whose calls do not say which of their tokens are generated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.engine.prompts.tokenization import Tokenized
from interp.errors import InterpError

Rows = list[tuple[Any, ...]]
"""Each row's real tokens: their ids, or one number for each embedding."""

_REMEMBERED = 4096
"""Rows. A loop may take many sequences in turn."""


def real_rows(tokens: Tensor, real: Bool[Tensor, "batch column"]) -> Rows:
    marks = (tokens if tokens.ndim == 2 else tokens.detach()[..., :8].flatten(2).float().sum(2)).cpu()
    return [tuple(row[kept].tolist()) for row, kept in zip(marks, real, strict=True)]


def stated_lengths(
    prompts: Sequence[Tokenized], ids: Int[Tensor, "batch column"] | None, real: Bool[Tensor, "batch key"]
) -> Int[Tensor, "batch"]:
    """For each row of a call, the length of the prompt that it starts with. `ids` are the last tokens of `real`."""
    rows, cached = len(real), 0 if ids is None else real.shape[1] - ids.shape[1]
    fed: Rows = [()] * rows if ids is None else real_rows(ids, real[:, cached:])
    lengths = []
    for row, (tokens, start) in enumerate(zip(fed, real[:, :cached].sum(1).tolist(), strict=True)):
        fitting = [one for one in prompts if all(a == b for a, b in zip(one.ids[start:], tokens, strict=False))]
        if rows % len(prompts) == 0 and (own := prompts[row // (rows // len(prompts))]) in fitting:
            fitting = [own] if len(own) <= start + len(tokens) or start or not tokens else fitting
        if len({len(one) for one in fitting}) != 1:
            raise InterpError(
                f"Row {row} of this call ({list(tokens)!r:.60}) starts with {'several' if fitting else 'none'} of the "
                f"prompts given as `prompt`, of which the first is {prompts[0].ids!r:.60}. Give one prompt for each "
                "row, in order, with the same BOS."
            )
        lengths.append(len(fitting[0]))
    return torch.tensor(lengths)


@dataclass
class Remembered:
    """The tokens of one call, and what it predicted after them."""

    call: Any
    block: object
    """Stands for the `with` block that it was made in."""
    hashes: list[int]
    """Of its rows."""
    extends: bool
    """Whether it was itself an earlier call with one more token."""
    predicted: Int[Tensor, "batch"] | None = None
    """None if its logits were not seen."""

    def note_logits(self, logits: Float[Tensor, "batch column vocab"], real: Bool[Tensor, "batch key"]) -> None:
        """The logits are those of the last columns."""
        last = (logits.shape[1] - 1 - real.flip(1).int().argmax(1)).clamp(min=0)
        self.predicted = logits.detach()[torch.arange(len(real)), last].argmax(-1)


class RecentCalls:
    """Recognises a call that is a recent one with one more token."""

    def __init__(self) -> None:
        self._by_hash: dict[int, tuple[Remembered, int]] = {}

    def extended_by(self, rows: Rows, block: object) -> tuple[Remembered | None, bool]:
        """The call that these rows extend, and whether this looks like decoding.

        It does if the new token is the one predicted. A sampled token may be any, so within one block it also does the
        second time.
        """
        extended = None
        for tokens in filter(None, rows):
            if (found := self._by_hash.get(hash(tokens[:-1]))) is None:
                continue
            extended, place = found
            if (
                extended.predicted is None
                or isinstance(tokens[-1], float)
                or (extended.extends and extended.block is block)
            ):
                return extended, True
            if tokens[-1] == extended.predicted[place]:
                return extended, True
        return extended, False

    def add(self, call: Any, block: object, rows: Rows, extends: bool) -> Remembered:
        remembered = Remembered(call, block, list(map(hash, rows)), extends)
        for place, key in enumerate(remembered.hashes):
            self._by_hash.pop(key, None)
            self._by_hash[key] = remembered, place
        while len(self._by_hash) > _REMEMBERED:
            del self._by_hash[next(iter(self._by_hash))]
        return remembered


def with_replies_marked(prompts: list[Tokenized], stated: Sequence[Tokenized]) -> list[Tokenized]:
    """For our own calls: what follows a stated prompt counts as generated. Any other input is a prompt of its own."""

    def marked(prompt: Tokenized) -> Tokenized:
        starts = [len(one) for one in stated if prompt.ids[: len(one)] == one.ids]
        return replace(prompt, forced=len(prompt) - max(starts)) if starts else prompt

    return list(map(marked, prompts)) if stated else prompts


def looks_padded(ids: Int[Tensor, "batch column"], pad_ids: list[int]) -> bool:
    """Whether the rows end in runs of a padding token that differ in length."""
    runs = torch.isin(ids.cpu(), torch.tensor(pad_ids, dtype=ids.dtype)).flip(1).cumprod(1).sum(1)
    return bool(runs.max() - runs.min() > 1)  # one alone may be the end of a text
