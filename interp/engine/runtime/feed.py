"""`Feed`: the prompt and position of every column of a forward pass, whatever the padding and the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.engine.positions import At, locate
from interp.engine.prompts.tokenization import Tokenized

PADDING = -1


class BatchKey:
    """Identifies one batch across the passes that continue it. Stateful edits use it as a weak key."""


@dataclass(frozen=True, eq=False)
class Feed:
    """Maps an activation's first two axes to prompts and token positions. Positions live on the CPU."""

    positions: Int[Tensor, "batch column"]
    """Each column's index among its prompt's real tokens, or `PADDING`."""
    key_positions: Int[Tensor, "batch key"]
    """The same for every token so far, the cached ones included."""
    prompt_lengths: Int[Tensor, "batch"]
    rows: Int[Tensor, "batch"]
    """Each row's index among the prompts of the whole call, which may take several passes."""
    prompts: Sequence[Tokenized] | None = None
    """All the prompts of the call; `None` in the user's own calls."""
    max_new_tokens: int | None = None
    """How many tokens may be generated after the prompt; `None` when that is not known."""
    batch: BatchKey = field(default_factory=BatchKey)
    lengths: Sequence[int] | None = None
    """The positions of every input of the call, where those are not prompts."""
    token_ids: Int[Tensor, "batch column"] | None = None
    """In the user's own calls, the ids being fed, on their own device; `None` for embeddings."""

    @classmethod
    def from_mask(
        cls,
        real: Bool[Tensor, "batch key"],
        columns: int,
        prompt_lengths: Int[Tensor, "batch"] | None = None,
        rows: Sequence[int] | None = None,
        prompts: Sequence[Tokenized] | None = None,
        max_new_tokens: int | None = None,
        batch: BatchKey | None = None,
    ) -> "Feed":
        """A pass over the last `columns` tokens of `real`. By default all of them are the prompt."""
        keys = (real.cumsum(1) - 1).masked_fill(~real, PADDING)
        lengths = real.sum(1) if prompt_lengths is None else prompt_lengths
        order = torch.arange(len(real)) if rows is None else torch.tensor(rows)
        return cls(
            keys[:, keys.shape[1] - columns :], keys, lengths, order, prompts, max_new_tokens, batch or BatchKey()
        )

    @classmethod
    def unpadded(cls, batch: int, columns: int) -> "Feed":
        return cls.from_mask(torch.ones(batch, columns, dtype=torch.bool), columns, max_new_tokens=0)

    @property
    def real(self) -> Bool[Tensor, "batch column"]:
        return self.positions != PADDING

    @property
    def generated(self) -> Bool[Tensor, "batch column"]:
        return self.positions >= self.prompt_lengths[:, None]

    @property
    def all_lengths(self) -> list[int]:
        """The length of every prompt of the call, in the call's order."""
        if self.prompts is None:
            return self.prompt_lengths.tolist() if self.lengths is None else list(self.lengths)
        return [len(prompt) - prompt.forced for prompt in self.prompts]

    def narrow(self, columns: Int[Tensor, "batch chosen"]) -> "Feed":
        """The feed of a tensor that holds only these columns."""
        ids = None if self.token_ids is None else self.token_ids.gather(1, columns.to(self.token_ids.device))
        return replace(self, positions=self.positions.gather(1, columns), token_ids=ids)

    def with_keys(self, key_positions: Int[Tensor, "batch key"]) -> "Feed":
        return replace(self, key_positions=key_positions)

    def over_keys(self, count: int) -> "Feed":
        """The feed of a layer's `count` keys: a sliding cache has dropped some, a static one has spares."""
        keys = self.key_positions
        if count != keys.shape[1]:
            keys = torch.nn.functional.pad(keys[:, -count:], (0, max(count - keys.shape[1], 0)), value=PADDING)
        return replace(self, positions=keys, key_positions=keys, token_ids=None)

    def locate(self, at: At, whole_call: bool = False) -> list[list[int]]:
        """The positions that `at` means in each row, or in each prompt of the `whole_call`."""
        here = zip(self.rows.tolist(), self.prompt_lengths.tolist(), strict=True)
        found = []
        for row, length in enumerate(self.all_lengths) if whole_call else here:
            if self.prompts is None:
                label = f"row {row} of your own call" if self.lengths is None else f"input {row}"
                found.append(locate(at, length, {}, label, self.max_new_tokens))
            else:
                prompt = self.prompts[row]
                found.append(locate(at, length, prompt.spans, f"the prompt {prompt}", self.max_new_tokens))
        return found


def padded(rows: Sequence[Sequence[int]], fill: int = PADDING, left: bool = False) -> Int[Tensor, "row column"]:
    """Ragged rows as one tensor."""
    width = max(map(len, rows))
    gaps = [[fill] * (width - len(row)) for row in rows]
    filled = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, gaps, strict=True)]
    return torch.tensor(filled, dtype=torch.long)
