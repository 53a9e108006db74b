"""The gated modules of Shadow Casting with their output head, the losses that train them, and their edit."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import gelu, linear, normalize, silu

from interp.engine import Edit, Feed, Site
from interp.errors import InterpError

TEMPERATURE = 0.1


@dataclass(frozen=True)
class Adapter:
    """Guidance is `h + tanh(gate) * down(gelu(up(h)))`, and fusion `h + tanh(gate) * down(silu(up(h)) * value(u))`."""

    gate: Float[Tensor, "d"]
    up: Float[Tensor, "hidden d"]
    down: Float[Tensor, "d hidden"]
    mean: Float[Tensor, "d"]
    head: Float[Tensor, "rank d"]
    """With `mean`, the target's whitening as training left it."""
    value: Float[Tensor, "hidden d_source"] | None = None
    """Only in fusion."""

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> "Adapter":
        return cls(**{field.name: tensors[field.name] for field in fields(cls) if field.name in tensors})

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def to(self, device: torch.device) -> "Adapter":
        return Adapter.stored({name: tensor.to(device) for name, tensor in self.tensors().items()})

    def change(self, h: Float[Tensor, "... d"], u: Float[Tensor, "... d_source"] | None) -> Float[Tensor, "... d"]:
        opened = linear(h, self.up)
        hidden = gelu(opened) if self.value is None or u is None else silu(opened) * linear(u, self.value)
        return self.gate.tanh() * linear(hidden, self.down)

    def __call__(self, h: Float[Tensor, "... d"], u: Tensor | None = None, head: bool = True) -> Tensor:
        adapted = h + self.change(h, u)
        return linear(adapted - self.mean, self.head) if head else adapted


def neighbourhoods(x: Float[Tensor, "batch d"]) -> Float[Tensor, "batch other"]:
    """For each row, the log-softmax of its cosines with the other rows."""
    unit = normalize(x, dim=1)
    return (_others(unit @ unit.T) / TEMPERATURE).log_softmax(1)


def relational_loss(student: Float[Tensor, "batch d"], teacher: Float[Tensor, "batch d_source"]) -> Tensor:
    """The mean KL(teacher || student) between neighbourhoods."""
    theirs = neighbourhoods(teacher)
    return (theirs.exp() * (theirs - neighbourhoods(student))).sum(1).mean()


def label_loss(student: Float[Tensor, "batch d"], classes: Int[Tensor, "batch"]) -> Tensor:
    """Supervised contrastive: the log-probability that a row's neighbour has its label, where one does."""
    alike = _others(classes[:, None] == classes).to(student.dtype)
    return -(neighbourhoods(student) * alike / alike.sum(1, keepdim=True).clamp_min(1)).sum(1).mean()


def _others(square: Tensor) -> Tensor:
    """Without the diagonal."""
    count = len(square)
    return square.flatten()[1:].view(count - 1, count + 1)[:, :-1].reshape(count, count - 1)


POOLS = ("mean", "first", "last")


@dataclass(frozen=True, eq=False, repr=False)
class Adapt(Edit):
    """Applies a cast's adapter at the target's site.

    It was trained on pooled features and is not linear, so applying it to each token would not give what was scored.
    The edit changes the tokens so that their pooled vector is exactly the adapter's output.
    """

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
