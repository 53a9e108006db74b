"""Attention's softmax, with soft caps, sliding windows and sinks."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * (x / cap).tanh()


def with_sink(scores: Float[Tensor, "... key"], sink: Float[Tensor, "..."] | None) -> Float[Tensor, "... key"]:
    """Softmax. A sink is one more score, whose share goes to no key."""
    if sink is None:
        return scores.softmax(-1)
    column = sink.to(scores).expand(scores.shape[:-1])[..., None]
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


@dataclass(frozen=True)
class Softmax:
    """One head's softmax over the keys up to and including the query's own position."""

    cap: float | None = None
    window: int | None = None
    """How many of the latest keys it sees."""
    sink: Float[Tensor, ""] | None = None
    chunk: int | None = None
    """The length of the chunks within which it attends."""

    def __call__(self, products: Float[Tensor, "... key"], mask: Tensor | None = None) -> Float[Tensor, "... key"]:
        """Without a `mask`, the query is at the last key."""
        keys = products.shape[-1]
        mask = self.mask(torch.full((), keys - 1, device=products.device), keys) if mask is None else mask
        return with_sink(capped(products, self.cap) + mask.to(products.dtype), self.sink)

    def mask(self, queries: Int[Tensor, "..."], keys: int) -> Float[Tensor, "... key"]:
        """0 at the keys that queries at these positions see, and -inf at the others."""
        behind = queries[..., None] - torch.arange(keys, device=queries.device)
        seen = (behind >= 0) & (behind < (self.window or keys))
        return torch.where(seen & (behind <= queries[..., None] % self.chunk) if self.chunk else seen, 0.0, -torch.inf)

    def slope(self, products: Float[Tensor, "... key"]) -> Tensor | float:
        """The derivative of the cap."""
        return 1.0 if self.cap is None else 1 - (products / self.cap).tanh().square()

    def visible(self, keys: int) -> int:
        return min((keys - 1) % (self.chunk or keys) + 1, self.window or keys)
