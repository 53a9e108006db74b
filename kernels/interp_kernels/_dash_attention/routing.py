"""From routing weights to the prior and back, and the record that shows them to the user."""

from dataclasses import dataclass

import torch
from torch import Tensor

from interp_kernels._dash_attention.settings import FLOOR, Settings


@dataclass(frozen=True, eq=False)
class Routing:
    """Which chunks each token attends to. The heads of a group share their routing."""

    weights: Tensor
    """`[batch, kv_head, query, chunk]`: entmax's probabilities averaged over the group; 0 for the own chunk."""
    selected: Tensor
    """The same shape, bool: the chunks with weight, and the token's own."""
    bias: Tensor
    """The same shape: what the prior adds to the scores of a chunk's keys; -inf where it is not selected."""
    visible: Tensor
    """`[batch, query]`: the number of chunks that dense causal attention would read; 0 for padding."""

    @property
    def active(self) -> Tensor:
        """`[batch, kv_head, query]`: the number of chunks selected."""
        return self.selected.sum(-1)

    @property
    def sparsity(self) -> float:
        """The share of causally visible chunks that are skipped."""
        visible = int(self.visible.sum()) * self.selected.shape[1]
        return 1 - int(self.selected.count_nonzero()) / visible if visible else 0.0

    def __repr__(self) -> str:
        return f"Routing({list(self.weights.shape)}, sparsity={self.sparsity:.4f})"


def prior_bias(weights: Tensor, settings: Settings) -> Tensor:
    """The bias of each routed chunk, and -inf for the others."""
    skipped = weights == 0
    bias = weights.masked_fill(skipped, 1).log_()
    if settings.centered:
        count = (~skipped).sum(-1, keepdim=True).clamp_min_(1)
        bias = (bias - bias.sum(-1, keepdim=True) / count).div_(settings.sigma)
    return bias.masked_fill_(skipped, -torch.inf)


def router_backward(
    q: Tensor, summaries: Tensor, probabilities: Tensor, bias_gradient: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The gradients that reach queries and summaries through the prior, with the support held fixed.

    `probabilities` are `[batch, kv_head, group, query, chunk]`, and `bias_gradient` lacks the group.
    """
    total = probabilities.sum(2)
    skipped = total == 0
    wanted = bias_gradient.masked_fill(skipped, 0)
    if settings.centered:
        wanted = (wanted - wanted.sum(-1, True) / (~skipped).sum(-1, True).clamp_min(1)) / settings.sigma
    wanted = (wanted / total).masked_fill_(skipped, 0)[:, :, None]
    slopes = probabilities.pow(2 - settings.alpha).masked_fill_(probabilities <= FLOOR, 0)
    weighted = slopes * wanted
    mean = weighted.sum(-1, True) / slopes.sum(-1, True).clamp_min(FLOOR)
    scores = weighted.addcmul_(slopes, mean, value=-1).mul_(settings.gamma * settings.scale).flatten(2, 3)
    grouped = q.to(scores.dtype).unflatten(1, (summaries.shape[1], -1)).flatten(2, 3)
    return (scores @ summaries.to(scores.dtype)).view(q.shape), scores.mT @ grouped
