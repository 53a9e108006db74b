"""Influence, pruning and the two scores of Ameisen et al. 2025, on an adjacency matrix `[target, source]`."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

NODE_SHARE, EDGE_SHARE = 0.8, 0.98
Adjacency = Float[Tensor, "target source"]


@dataclass(frozen=True)
class GraphScores:
    """How much of a graph over features runs through them, and not through errors."""

    replacement: float
    completeness: float


def shares(adjacency: Adjacency) -> Adjacency:
    """Each source's share of a target's absolute input."""
    sizes = adjacency.abs()
    return sizes.div_(sizes.sum(1, keepdim=True).clamp_min(1e-10))


def influence(normalised: Adjacency, weights: Float[Tensor, "source"], targets: Tensor | None = None) -> Tensor:
    """`w (N + N² + ...)`, which ends as there is no cycle. `targets` are the rows' nodes, if some have none."""
    total, reached = torch.zeros_like(weights), weights
    while (reached := (reached if targets is None else reached[targets]) @ normalised).any():
        total += reached
    return total


def holding(scores: Tensor, share: float) -> Bool[Tensor, "..."]:
    """The largest scores that hold this share of their sum, with any ties."""
    ordered = scores[scores > 0].sort(descending=True).values
    if not len(ordered):
        return scores > 0
    sums = ordered.double().cumsum(0)
    return scores >= ordered[min(int(torch.searchsorted(sums, share * sums[-1])), len(ordered) - 1)]


def main_edges(adjacency: Adjacency, weights: Float[Tensor, "node"]) -> Bool[Tensor, "target source"]:
    normalised = shares(adjacency)
    return holding(normalised * (influence(normalised, weights) + weights)[:, None], EDGE_SHARE)


def prune(
    adjacency: Adjacency, weights: Float[Tensor, "node"], units: Bool[Tensor, "node"], errors: Bool[Tensor, "node"]
) -> tuple[Bool[Tensor, "node"], Bool[Tensor, "target source"]]:
    """The nodes and edges to keep. Tokens and logits, which are neither units nor errors, always are."""
    nodes = holding(influence(shares(adjacency), weights), NODE_SHARE) | ~(units | errors)
    edges = main_edges(adjacency * nodes * nodes[:, None], weights)
    while (loose := nodes & (((units | errors) & ~edges.any(0)) | (units & ~edges.any(1)))).any():
        nodes = nodes & ~loose
        edges = edges & nodes & nodes[:, None]
    return nodes, edges


def scores(
    adjacency: Adjacency, weights: Float[Tensor, "node"], tokens: Bool[Tensor, "node"], errors: Bool[Tensor, "node"]
) -> GraphScores:
    normalised = shares(adjacency)
    own = influence(normalised, weights)
    explained, weighed = 1 - normalised[:, errors].sum(1), own + weights
    return GraphScores(
        float(own[tokens].sum() / own[tokens | errors].sum()), float(explained @ weighed / weighed.sum())
    )


def cumulative_influence(adjacency: Adjacency, weights: Float[Tensor, "node"]) -> Float[Tensor, "node"]:
    """For each node, the share of all influence that it and the more influential ones hold."""
    ordered, order = influence(shares(adjacency), weights).sort(descending=True)
    return torch.empty_like(ordered).scatter_(0, order, ordered.cumsum(0) / ordered.sum().clamp_min(1e-30))
