"""The two contrastive losses. An anchor's pivots attract it in one branch, and repel it in the other."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

Means = Float[Tensor, "window latent"]
Pairs = Bool[Tensor, "window window"]


def identity_loss(anchors: Means, pivots: Pairs, other_works: Pairs, temperature: float) -> Tensor:
    """MIL-NCE: -log of the pivots' share of exp(cos / temperature), among pivots and other works."""
    logits = _cosines(anchors, anchors) / temperature
    return (_log_sum(logits, pivots | other_works) - _log_sum(logits, pivots)).mean()


def variation_loss(anchors: Means, views: Means, rivals: Means, pivots: Pairs, temperature: float) -> Tensor:
    """InfoNCE: -log of the second view's share, against the `rivals` at the anchor's pivots."""
    own = _cosines(anchors, views).diagonal() / temperature
    return (torch.logaddexp(own, _log_sum(_cosines(anchors, rivals) / temperature, pivots)) - own).mean()


def contrast_weight(step: int, steps: int, warm_up: float, ramp: float) -> float:
    """0 during the warm-up, and then a straight line up to 1. Steps count from 0."""
    past = step + 1 - round(warm_up * steps)
    return min(max(past / max(round(ramp * steps), 1), 0.0), 1.0)


def nearest_pivots(means: Float[Tensor, "window d"], candidates: Pairs, count: int) -> Pairs:
    """Each window's most similar candidates."""
    cosines = _cosines(means, means).masked_fill(~candidates, -torch.inf)
    return candidates & torch.zeros_like(candidates).scatter_(1, cosines.topk(min(count, len(means))).indices, True)


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    return normalize(first, dim=1, eps=1e-6) @ normalize(second, dim=1, eps=1e-6).T


def _log_sum(logits: Tensor, counted: Tensor) -> Tensor:
    return logits.masked_fill(~counted, -torch.inf).logsumexp(1)
