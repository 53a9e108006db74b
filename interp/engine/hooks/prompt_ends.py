"""Where the prompt ends in a user's own decoding loop, whose calls do not say which of their tokens are generated."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.engine.prompts.tokenization import Tokenized
from interp.errors import InterpError

Rows = list[tuple[Any, ...]]
"""Each row's real tokens: their ids, or one number for each embedding."""

_REMEMBERED = 2
"""Calls. A loop may alternate between two sequences, as guidance and contrastive decoding do."""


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
    rows: Rows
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
        self._calls: deque[Remembered] = deque(maxlen=_REMEMBERED)

    def extended_by(self, rows: Rows) -> tuple[Remembered | None, bool]:
        """The call that these rows extend, and whether this looks like decoding.

        It does if the new token is the one predicted. A sampled token may be any, so it also does the second time.
        """
        for earlier in reversed(self._calls):
            places = {tokens: place for place, tokens in enumerate(earlier.rows)}
            if not (
                found := [(places[tokens[:-1]], tokens[-1]) for tokens in rows if tokens and tokens[:-1] in places]
            ):
                continue
            if earlier.extends or earlier.predicted is None:
                return earlier, True
            predicted = earlier.predicted.tolist()
            return earlier, any(token == predicted[place] or isinstance(token, float) for place, token in found)
        return None, False

    def add(self, call: Any, rows: Rows, extends: bool) -> Remembered:
        self._calls.append(Remembered(call, rows, extends))
        return self._calls[-1]
