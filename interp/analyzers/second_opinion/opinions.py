"""What each method's result says of each head, and how far two methods agree. Nothing here runs a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.acc import CircuitsResult, head_shares
from interp.analyzers.attribution import AttributionResult
from interp.analyzers.edges import EAPResult
from interp.analyzers.patching import PatchingResult
from interp.stats import Floats


@dataclass(frozen=True)
class Opinion:
    """One method's score for every head, `[layer, head]`."""

    scores: Floats
    tie_breaks: Floats | float = 0.0

    @property
    def ranks(self) -> Floats:
        """From 1 for the largest score of either sign. A head that scores 0 has none, and gets NaN."""
        sizes, ties = np.abs(self.scores).ravel(), np.broadcast_to(self.tie_breaks, self.scores.shape).ravel()
        ranks = np.lexsort((-ties, -sizes)).argsort() + 1.0
        return np.where(sizes > 0, ranks, np.nan).reshape(self.scores.shape)

    def heads(self, size: int) -> list[str]:
        """The first `size`, or all that have a rank."""
        ranks = self.ranks
        chosen = sorted(zip(ranks[ranks <= size], *np.nonzero(ranks <= size), strict=True))
        return [f"{layer}.{head}" for _, layer, head in chosen]


def of_circuits(result: CircuitsResult[Any], shape: tuple[int, int]) -> Opinion:
    """The share of the prompts whose circuit holds the head. Among equals, the one on more edges comes first."""
    edges = np.zeros(shape)
    for circuit in result.found.circuits:
        heads = {i: (node.layer, node.head) for i, node in enumerate(circuit.nodes) if node.kind == "head"}
        for end in (end for edge in circuit.edges for end in (edge.upstream, edge.downstream)):
            if end in heads:
                edges[heads[end]] += 1
    return Opinion(head_shares(result.found.circuits, shape), edges)


def of_attribution(result: AttributionResult, shape: tuple[int, int]) -> Opinion:
    scores = np.zeros(shape)
    for component, value in zip(result.found.components, result.found.mean, strict=True):
        if component.kind == "head":
            scores[component.layer, component.head] = value
    return Opinion(scores)


def of_sweep(result: PatchingResult, shape: tuple[int, int]) -> Opinion:
    """What is lost when the head is given its corrupt output."""
    return Opinion(-result.found.changes.reshape(shape))


def of_edges(result: EAPResult, shape: tuple[int, int]) -> Opinion:
    """The same loss along every path: the sum of the estimates for the edges that the head sends."""
    sent = dict(zip(result.found.senders, np.nansum(result.found.scores, axis=1), strict=True))
    return Opinion(-np.array([sent[f"z.{layer}.{head}"] for layer, head in np.ndindex(shape)]).reshape(shape))


def pooled(opinions: Sequence[Opinion]) -> Opinion:
    """By the sum of reciprocal ranks, so that a head counts even if some methods cannot see it."""
    return Opinion(np.nansum([1 / opinion.ranks for opinion in opinions], axis=0))


@dataclass(frozen=True)
class HeadOverlap:
    """How many heads two methods share, beside two sets of their sizes drawn at random."""

    methods: Sequence[str]
    shared: int
    chance: float
    p: float


def overlap(heads: Mapping[str, Sequence[str]], total: int) -> HeadOverlap:
    """From the heads of two methods, among `total` in the model."""
    from scipy.stats import hypergeom

    first, second = heads.values()
    shared = len({*first} & {*second})
    p = hypergeom.sf(shared - 1, total, len(first), len(second))
    return HeadOverlap(list(heads), shared, len(first) * len(second) / total, p)
