"""A circuit as a set, at three grains, and the Jaccard distances between such sets."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from interp.analyzers.acc.circuit import CircuitGraph
from interp.stats import Floats

Grain = Literal["components", "edges", "channels"]
GRAINS: tuple[Grain, ...] = ("components", "edges", "channels")


def counted_edges(circuit: CircuitGraph) -> list[int]:
    """Those from heads, other mixers and MLPs. Embeddings and biases are left out."""
    kinds = [node.kind for node in circuit.nodes]
    return [index for index, edge in enumerate(circuit.edges) if kinds[edge.upstream] in ("head", "mlp", "mixer")]


def as_set(circuit: CircuitGraph, grain: Grain) -> set[str]:
    """Positions, sides and weights are forgotten. A seed has no channel, and counts once at the finest grain."""
    names = [node.component for node in circuit.nodes]
    members = set()
    for edge in (circuit.edges[index] for index in counted_edges(circuit)):
        upstream = names[edge.upstream]
        pair = f"{upstream} > {'output' if edge.downstream is None else names[edge.downstream]}"
        channels = [f"{pair} # {channel}" for channel in edge.channels] or [pair]
        members.update({"components": [upstream], "edges": [pair], "channels": channels}[grain])
    return members


def numbered(sets: Sequence[set[str]]) -> tuple[list[str], list[list[int]]]:
    """As they are saved: every member's name once, and each set as indexes."""
    index = {name: place for place, name in enumerate(sorted(set().union(*sets)))}
    return list(index), [sorted(index[name] for name in one) for one in sets]


def jaccard_distances(sets: Sequence[Sequence[int]]) -> Floats:
    """Between sets that are not empty."""
    sizes = np.array([len(one) for one in sets])
    held = csr_array((np.ones(sizes.sum()), np.concatenate(sets), np.r_[0, sizes.cumsum()]))
    shared = (held @ held.T).toarray()
    return 1 - shared / (sizes[:, None] + sizes - shared)


def mean_distances(distances: Floats, groups: NDArray[np.int64], count: int) -> Floats:
    """`[group, group]`, over pairs of different prompts; NaN where there is no such pair."""
    member = np.eye(count)[groups]
    sizes = member.sum(0)
    pairs = np.outer(sizes, sizes) - np.diag(sizes)
    return np.divide(member.T @ distances @ member, pairs, out=np.full(pairs.shape, np.nan), where=pairs > 0)


def most_central(distances: Floats, members: NDArray[np.int64]) -> NDArray[np.int64]:
    """The members by their total distance to the others. The first is the medoid."""
    return members[np.argsort(distances[np.ix_(members, members)].sum(1).round(9), kind="stable")]
