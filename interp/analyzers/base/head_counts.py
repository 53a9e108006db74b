"""Counts how many saved ACC++ circuits hold each head."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def head_counts(circuits: Iterable[Mapping[str, Any]]) -> Counter[tuple[int, int]]:
    """How many of the circuits hold each `(layer, head)`, however often it fires in them."""
    counts: Counter[tuple[int, int]] = Counter()
    for circuit in circuits:
        counts.update(sorted({(node["layer"], node["head"]) for node in circuit["nodes"] if node["kind"] == "head"}))
    return counts


def head_shares(circuits: Sequence[Mapping[str, Any]], shape: tuple[int, int]) -> NDArray[np.float64]:
    """The same as a share of the circuits, `[layer, head]`."""
    shares = np.zeros(shape)
    for head, count in head_counts(circuits).items():
        shares[head] = count / len(circuits)
    return shares
