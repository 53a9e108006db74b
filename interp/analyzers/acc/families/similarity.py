"""Whether two circuits that use one head also drive it with the same signals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from interp.analyzers.acc.circuit import SIDE_NAMES, PromptCircuit, Side
from interp.analyzers.acc.families.grains import counted_edges
from interp.analyzers.acc.recomputed_signals import signals_of
from interp.engine import Model
from interp.stats import Floats


@dataclass(frozen=True)
class FiringInputs:
    """For one side of a circuit's firings: the sum of the signals into each, at unit length."""

    nodes: list[int]
    heads: list[str]
    vectors: Floats


Drives = dict[Side, FiringInputs]


def drives_of(model: Model, circuit: PromptCircuit) -> Drives:
    sums: dict[Side, defaultdict[int, Any]] = {side: defaultdict(float) for side in SIDE_NAMES}
    targets = {i: node for i in counted_edges(circuit) if (node := circuit.edges[i].downstream) is not None}
    for index, signal in signals_of(model, circuit, targets).items():
        sums[signal.side][targets[index]] += signal.written()[signal.position].cpu().numpy()
    drives = {}
    for side, found in sums.items():
        vectors = np.array(list(found.values())).reshape(len(found), model.d_model)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
        drives[side] = FiringInputs(list(found), [circuit.nodes[node].component for node in found], vectors)
    return drives


def cosines(ours: FiringInputs, theirs: FiringInputs) -> Floats:
    return ours.vectors @ theirs.vectors.T


@dataclass(frozen=True)
class GroupCosines:
    """`[group][group]`: the mean cosine between different circuits' firings of one head, and of different heads."""

    same_head: list[list[float | None]]
    other_heads: list[list[float | None]]


def compare_groups(groups: Sequence[Sequence[Drives]]) -> GroupCosines:
    cells = [[[_pair(a, b) for a in ours for b in theirs if a is not b] for theirs in groups] for ours in groups]
    return GroupCosines(*([[_mean([pair[i] for pair in cell]) for cell in row] for row in cells] for i in (0, 1)))


def _pair(ours: Drives, theirs: Drives) -> tuple[float | None, float | None]:
    """Each shared head counts once on each side, however often it fires."""
    same, other = [], []
    for side in SIDE_NAMES:
        table, (rows, columns) = (
            cosines(ours[side], theirs[side]),
            (np.array(x[side].heads, str) for x in (ours, theirs)),
        )
        same += [table[np.ix_(rows == head, columns == head)].mean() for head in np.intersect1d(rows, columns)]
        other += table[rows[:, None] != columns].tolist()
    return _mean(same), _mean(other)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
