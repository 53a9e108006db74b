"""Average-linkage clusters, and figures of how well they follow labels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from interp.stats import Floats, Ints

_SMALLEST = 0.05
"""Of the prompts: a smaller branch is strays, and does not count as one of the clusters asked for."""
_MOST_STRAY_BRANCHES = 28


@dataclass(frozen=True)
class Tree:
    """A linkage of circuits, and the clusters that cutting it gives."""

    linkage: Floats
    clusters: Ints
    """Each prompt's, numbered from the largest."""
    main: int
    """How many of them are more than strays."""
    cut: float


def grow_tree(distances: Floats, count: int | None) -> Tree:
    """Cut at the highest level with `count` clusters besides strays, or by default with the best silhouette.

    Average linkage splits off single prompts first, so a plain cut into two branches says nothing. It is taken only
    where no cut leaves enough clusters.
    """
    from sklearn.metrics import silhouette_score

    merges = linkage(squareform(distances, checks=False), "average")

    def main(clusters: Ints) -> int:
        return int((np.bincount(clusters) >= _SMALLEST * len(clusters)).sum())

    fitting = [clusters for clusters in highest_cuts(merges, count or 2) if main(clusters) >= (count or 2)]
    if count is None:
        fitting = [clusters for clusters in fitting if clusters.max() + 1 < len(clusters)]
        fitting.sort(key=lambda clusters: -round(silhouette_score(distances, clusters, metric="precomputed"), 9))
    chosen = fitting[0] if fitting else _by_size(fcluster(merges, count or 2, "maxclust"))
    made = len(merges) - int(chosen.max())
    heights = np.r_[0.0, merges[:, 2], merges[-1, 2]]
    return Tree(
        merges, chosen, main(chosen) if fitting else int(chosen.max()) + 1, float(heights[made : made + 2].mean())
    )


def highest_cuts(merges: Floats, wanted: int) -> list[Ints]:
    """From two branches down, far enough to leave room for the strays beside the `wanted` clusters."""
    most = min(wanted + _MOST_STRAY_BRANCHES, len(merges) + 1)
    return [_by_size(fcluster(merges, branches, "maxclust")) for branches in range(2, most + 1)]


def adjusted_rand(clusters: Ints, labels: Ints) -> Floats:
    """Hubert and Arabie's index, for each row of `labels` `[draw, prompt]`: scikit-learn's takes one at a time."""

    def pairs(counts: NDArray[np.int64]) -> Floats:
        return (counts * (counts - 1) / 2).sum(-1)

    cells = (clusters.max() + 1) * (labels.max() + 1)
    codes = clusters * (labels.max() + 1) + labels + cells * np.arange(len(labels))[:, None]
    together = pairs(np.bincount(codes.ravel(), minlength=cells * len(labels)).reshape(len(labels), -1))
    ours, theirs = pairs(np.bincount(clusters)), pairs(np.bincount(labels[0]))
    expected = ours * theirs / (len(clusters) * (len(clusters) - 1) / 2)
    room = (ours + theirs) / 2 - expected
    return (together - expected) / room if room else np.ones(len(labels))


def separation(distances: Floats, labels: Ints) -> Floats:
    """The mean distance between labels minus that within them, for each row of `labels`. It needs no cut."""
    sizes, total, count = np.bincount(labels[0]), distances.sum(), len(distances)
    same = (sizes * (sizes - 1)).sum()
    within = sum((((labels == label) @ distances) * (labels == label)).sum(1) for label in range(len(sizes)))
    return (total - within) / (count * (count - 1) - same) - within / same


def _by_size(clusters: Ints) -> Ints:
    _, first, codes, sizes = np.unique(clusters, return_index=True, return_inverse=True, return_counts=True)
    return np.lexsort((first, -sizes)).argsort()[codes]
