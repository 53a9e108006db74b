"""What each method's result says of each head, and how far two methods agree. Nothing here runs a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.base.head_counts import head_shares
from interp.analyzers.base.result import Result

Grid = NDArray[np.float64]
"""`[layer, head]`."""


@dataclass(frozen=True)
class Opinion:
    """One method's score for every head."""

    scores: Grid
    tie_breaks: Grid | float = 0.0

    @property
    def ranks(self) -> Grid:
        """From 1 for the largest score of either sign. A head that scores 0 has none, and gets NaN."""
        sizes, ties = np.abs(self.scores).ravel(), np.broadcast_to(self.tie_breaks, self.scores.shape).ravel()
        ranks = np.lexsort((-ties, -sizes)).argsort() + 1.0
        return np.where(sizes > 0, ranks, np.nan).reshape(self.scores.shape)

    def heads(self, size: int) -> list[str]:
        """The first `size`, or all that have a rank."""
        ranks = self.ranks
        chosen = sorted(zip(ranks[ranks <= size], *np.nonzero(ranks <= size), strict=True))
        return [f"{layer}.{head}" for _, layer, head in chosen]


def of_circuits(result: Result, shape: tuple[int, int]) -> Opinion:
    """The share of the prompts whose circuit holds the head. Among equals, the one on more edges comes first."""
    edges = np.zeros(shape)
    for circuit in result["circuits"]:
        heads = {i: (node["layer"], node["head"]) for i, node in enumerate(circuit["nodes"]) if node["kind"] == "head"}
        for end in (edge[key] for edge in circuit["edges"] for key in ("upstream", "downstream")):
            if end in heads:
                edges[heads[end]] += 1
    return Opinion(head_shares(result["circuits"], shape), edges)


def of_attribution(result: Result, shape: tuple[int, int]) -> Opinion:
    scores = np.zeros(shape)
    for component, value in zip(result["components"], result["mean"], strict=True):
        if component["kind"] == "head":
            scores[component["layer"], component["head"]] = value
    return Opinion(scores)


def of_sweep(result: Result, shape: tuple[int, int]) -> Opinion:
    """What is lost when the head is given its corrupt output."""
    return Opinion(-np.array(result["changes"], dtype=float).reshape(shape))


def of_edges(result: Result, shape: tuple[int, int]) -> Opinion:
    """The same loss along every path: the sum of the estimates for the edges that the head sends."""
    sent = dict(zip(result["senders"], np.nansum(np.array(result["scores"], dtype=float), axis=1), strict=True))
    return Opinion(-np.array([sent[f"z.{layer}.{head}"] for layer, head in np.ndindex(shape)]).reshape(shape))


def pooled(opinions: Sequence[Opinion]) -> Opinion:
    """By the sum of reciprocal ranks, so that a head counts even if some methods cannot see it."""
    return Opinion(np.nansum([1 / opinion.ranks for opinion in opinions], axis=0))


def overlap(first: Sequence[str], second: Sequence[str], total: int) -> dict[str, Any]:
    """How many heads two sets share, beside two sets of their sizes drawn at random from `total`."""
    from scipy.stats import hypergeom

    shared = len({*first} & {*second})
    return {
        "shared": shared,
        "chance": len(first) * len(second) / total,
        "p": hypergeom.sf(shared - 1, total, len(first), len(second)),
    }
