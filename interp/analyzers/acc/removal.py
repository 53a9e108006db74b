"""Ranks candidates by integrated gradients, and removes them until an attention weight falls."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine import Softmax

_FIRST_TRY = 48
"""Nearly every side is settled within this many removals."""


@dataclass(frozen=True)
class Quadrature:
    """The trapezoid rule on [0, 1]."""

    points: Float[Tensor, "point 1"]
    weights: Float[Tensor, "point"]

    @classmethod
    def trapezoid(cls, steps: int, device: torch.device) -> "Quadrature":
        weights = torch.full((steps + 1,), 1 / steps, dtype=torch.float64, device=device)
        weights[[0, -1]] /= 2
        return cls(torch.linspace(0, 1, steps + 1, dtype=torch.float64, device=device)[:, None], weights)


@dataclass(frozen=True)
class Removal:
    """The candidates that were removed, in order, with their effects on the attention weight."""

    candidates: Int[Tensor, "removed"]
    effects: Float[Tensor, "removed key"]
    weights: list[float]
    """The attention weight after each removal."""


def path_gradient(
    scores: Float[Tensor, "key"], source: int, rule: Quadrature, softmax: Softmax
) -> Float[Tensor, "key"]:
    """The gradient of `softmax(z)[source]`, averaged along the line from zero to `scores`.

    A candidate that adds `m` to the scores has the integrated gradient `m @ path_gradient`.
    """
    path = rule.points * scores
    patterns = softmax(path)
    slopes = -patterns
    slopes[:, source] += 1
    return (rule.weights * patterns[:, source]) @ (slopes * softmax.slope(path))


def remove_until_below(
    scores: Float[Tensor, "key"],
    source: int,
    threshold: float,
    ranking: Float[Tensor, "component channel"],
    effects: Callable[[Int[Tensor, "chosen"]], Float[Tensor, "chosen key"]],
    most: int,
    softmax: Softmax,
) -> Removal | None:
    """Remove the highest-ranked candidates, at `most` so many; None if that is not enough."""
    for count in sorted({min(_FIRST_TRY, most), most}):
        order = _highest(ranking, count)
        removed = effects(order)
        weights = softmax(scores - removed.cumsum(0))[:, source].tolist()
        for index, weight in enumerate(weights):
            if weight < threshold:
                return Removal(order[: index + 1], removed[: index + 1], weights[: index + 1])
    return None


def _highest(ranking: Float[Tensor, "component channel"], count: int) -> Int[Tensor, "count"]:
    """`ranking.flatten().topk(count)`, ten times faster: the best lie in the rows with the best maxima."""
    width = ranking.shape[1]
    rows = ranking.amax(1).topk(min(count, len(ranking))).indices
    best = ranking[rows].flatten().topk(count).indices
    return rows[best // width] * width + best % width
