"""Every head's attention pattern on some prompts, without the zeros above the diagonal."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

_BLOCK = 64
"""Sources to a block. A block leaves out the destinations before its first source."""

Rows = slice | Int[Tensor, "prompt"]
"""Some prompts of the batch."""


class Patterns:
    """Stored by source, since ACC++ mostly asks how one token's message reaches all the later ones."""

    def __init__(self, heads: int, prompts: int, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._positions, self._starts = torch.arange(length, device=device), range(0, length, _BLOCK)
        shapes = [(heads, prompts, min(_BLOCK, length - start), length - start) for start in self._starts]
        sizes = list(map(math.prod, shapes))
        self._flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        self._blocks = [part.view(shape) for part, shape in zip(self._flat.split(sizes), shapes, strict=True)]
        origins = [
            torch.arange(0, size, shape[3], device=device).view(shape[:3]) + (sum(sizes[:index]) - index * _BLOCK)
            for index, (shape, size) in enumerate(zip(shapes, sizes, strict=True))
        ]
        self._origins: Int[Tensor, "head prompt source"] = torch.cat(origins, dim=2)
        """Where each source's weight at destination 0 would be."""

    @staticmethod
    def entries(heads: int, length: int) -> int:
        """About how many numbers it holds for one prompt."""
        return heads * length * min(length + _BLOCK, 2 * length) // 2

    def fill(self, first: int, patterns: Float[Tensor, "head prompt dest source"]) -> None:
        """Sets the heads from the `first` on."""
        for start, block in zip(self._starts, self._blocks, strict=True):
            block[first : first + len(patterns)] = patterns[..., start:, start : start + _BLOCK].mT

    def weights(self, heads: Tensor, prompts: Tensor | int, dests: Tensor, sources: Tensor) -> Tensor:
        """Single weights. The indexes broadcast."""
        return self._flat[self._origins[heads, prompts, sources] + dests] * (sources <= dests)

    def into(self, heads: int, rows: Rows, dests: Int[Tensor, "prompt n"]) -> Float[Tensor, "head prompt n source"]:
        """The first heads' attention from these destinations."""
        dests = dests[..., None]
        return self._flat.take(self._origins[:heads, rows, None] + dests).mul_(self._positions <= dests)

    def columns(self, heads: Tensor, prompts: Tensor | int, sources: Tensor) -> Float[Tensor, "... dest"]:
        windows = self._flat.unfold(0, len(self._positions), 1)
        return windows[self._origins[heads, prompts, sources]].mul_(self._positions >= sources[..., None])

    def over_dests(
        self, rows: Rows, weights: Float[Tensor, "head prompt dest n"]
    ) -> Float[Tensor, "head prompt source n"]:
        """Weighted sums of the first heads' columns."""
        blocks = zip(self._starts, self._blocks, strict=True)
        return torch.cat([block[: len(weights), rows] @ weights[:, :, start:] for start, block in blocks], dim=2)

    def over_sources(
        self, rows: Rows, messages: Float[Tensor, "head prompt source n"]
    ) -> Float[Tensor, "head prompt dest n"]:
        """What the first heads deliver."""
        delivered = messages.new_zeros(messages.shape)
        for start, block in zip(self._starts, self._blocks, strict=True):
            delivered[:, :, start:] += block[: len(messages), rows].mT @ messages[:, :, start : start + _BLOCK]
        return delivered
