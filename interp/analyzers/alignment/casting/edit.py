"""The adapter inside the target's forward pass.

It was trained on pooled features and is not linear, so applying it to each token would not give what was scored.
The edit changes the tokens so that their pooled vector is exactly the adapter's output.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.casting.adapter import Adapter
from interp.engine import Edit, Feed, Site
from interp.errors import InterpError

POOLS = ("mean", "first", "last")


@dataclass(frozen=True, eq=False, repr=False)
class Adapt(Edit):
    """Applies a cast's adapter at the target's site."""

    adapter: Adapter
    pool: str
    causal: bool
    source: Float[Tensor, "prompt d_source"] | None = None

    def describe(self) -> dict[str, Any]:
        return {"type": "Adapt", "site": self.site, "pool": self.pool, "gate": self.adapter.gate, "source": self.source}

    def __repr__(self) -> str:
        return f"Adapt({self.site!r}, pool={self.pool!r})"

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        is_map = value.ndim == 5  # [batch, 1, channel, height, width]
        h = (value.float().mean((3, 4)) if is_map else value.float()).flatten(2)
        adapter, u = self.adapter.to(value.device), self._source(feed, value.device)
        if self.pool == "mean":
            step = self._of_means(h, adapter, u, feed, chosen)
        else:
            wanted = feed.positions == 0 if self.pool == "first" else feed.positions >= feed.prompt_lengths[:, None] - 1
            step = adapter.change(h, u) * wanted.to(h)[..., None]
        return value + (step[..., None, None] if is_map else step.reshape(*step.shape[:2], *value.shape[2:])).to(value)

    def _of_means(self, h: Tensor, adapter: Adapter, u: Tensor | None, feed: Feed, chosen: Tensor) -> Tensor:
        counted = chosen & ~feed.generated
        if not torch.equal(counted.sum(1), feed.prompt_lengths) or (feed.max_new_tokens and feed.generated.any()):
            raise InterpError(
                "This cast reads the mean of a whole input, and this pass holds only some of its tokens, as when "
                "generating. Cast with pool='last' for that."
            )
        weights = counted.to(h)[..., None]
        h = h.masked_fill(weights == 0, 0)
        if not self.causal:
            return adapter.change(h.sum(1, keepdim=True) / weights.sum(1, keepdim=True), u)
        # No token may learn of a later one. These steps telescope, so the mean of every prefix is adapted.
        counts = weights.cumsum(1)
        totals = counts * adapter.change(h.cumsum(1) / counts.clamp_min(1), u)
        return totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1]))

    def _source(self, feed: Feed, device: torch.device) -> Tensor | None:
        if self.source is None:
            return None
        if len(self.source) != len(feed.all_lengths):
            raise InterpError(
                f"The fusion has the source's features of {len(self.source):,} inputs, and this call has "
                f"{len(feed.all_lengths):,}. Give one row for each, in their order."
            )
        return self.source[feed.rows, None].to(device)
