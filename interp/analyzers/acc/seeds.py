"""Where a circuit starts: the components that write the answer into the last position."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.removal import Quadrature
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.engine import Unembedding

_REMOVALS_AT_ONCE = 12


@dataclass(frozen=True)
class Seeds:
    """The components that a circuit starts from, with what each writes toward the answer."""

    weights: dict[int, float]
    """By component, largest first."""
    total: float
    """What all the components together contribute. There are no seeds unless it is positive."""
    exhausted: bool = False
    """Whether the helpful components ran out before the probability had fallen far enough."""


def linear_seeds(contributions: Float[Tensor, "component"]) -> Seeds:
    """The largest contributions along a direction, until together they exceed the net total."""
    ordered, order = contributions.double().sort(descending=True)
    total = float(ordered.sum())
    if total <= 0:
        return Seeds({}, total)
    positive = ordered[ordered > 0]
    last = min(int((positive.cumsum(0) <= total).sum()), len(positive) - 1)
    count = int((ordered >= min(float(positive[last]), total / 2)).sum())
    return Seeds(dict(zip(order[:count].tolist(), ordered[:count].tolist(), strict=True)), total)


def probability_seeds(
    unembedding: Unembedding,
    normalised: Float[Tensor, "d_model"],
    logits: Float[Tensor, "vocab"],
    tokens: list[int],
    tau: float,
    rule: Quadrature,
    contributions: Callable[[Float[Tensor, "d_model"]], Float[Tensor, "component"]],
    share: Callable[[int], Float[Tensor, "d_model"]],
) -> Seeds:
    """The components whose removal undoes `tau` of what the residual adds to the tokens' log-probability.

    `contributions` reads every component along a direction, and `share` is one component's part of `normalised`.
    """
    bias = unembedding.read(torch.zeros_like(normalised))
    target = logits[tokens].softmax(0)

    def objective(rows: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
        return log_probabilities(rows)[..., tokens] @ target

    clean = float(objective(logits))
    total = clean - float(objective(bias))
    if total <= 0:
        return Seeds({}, total)
    gradient = -(rule.weights.to(logits) @ log_probabilities(torch.lerp(bias, logits, rule.points.to(logits))).exp())
    gradient[tokens] += target
    ordered, order = contributions(unembedding.direction(gradient)).sort(descending=True)
    helpful = dict(zip(order[ordered > 0].tolist(), ordered[ordered > 0].tolist(), strict=True))

    components, left = list(helpful), normalised[None]
    for start in range(0, len(components), _REMOVALS_AT_ONCE):
        left = left[-1] - torch.stack([share(c) for c in components[start : start + _REMOVALS_AT_ONCE]]).cumsum(0)
        enough = (clean - objective(unembedding.read(left)) >= tau * total).tolist()
        if any(enough):
            return Seeds({c: helpful[c] for c in components[: start + enough.index(True) + 1]}, total)
    return Seeds(helpful, total, exhausted=True)


def likeliest_tokens(logits: Float[Tensor, "vocab"], top_k: int | None, top_p: float | None) -> list[int]:
    """The `top_k` likeliest, or the fewest whose probability reaches `top_p`."""
    probabilities, order = logits.cpu().double().softmax(0).sort(descending=True)
    return order[: top_k if top_p is None else int((probabilities.cumsum(0) < top_p).sum()) + 1].tolist()
