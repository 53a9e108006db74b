"""How far the models agree on held-out items in the common space, averaged over their pairs."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.alignment.cosines import CosineScorer, Samples, cosine, estimates, over_shuffles
from interp.analyzers.alignment.pair.holdout import Whitened
from interp.analyzers.alignment.rotation import joint_rotation
from interp.progress import progress_bar

SHUFFLES = 10


def agreement(
    common: Sequence[Tensor], whitened: Sequence[Whitened], parts: Mapping[str, slice], scorer: CosineScorer, seed: int
) -> dict[str, Any]:
    """`common` holds each model's held-out rows after its rotation. The control refits all on shuffled rows."""
    generator, nulls = torch.Generator().manual_seed(seed), []
    with progress_bar(SHUFFLES, "shuffles", "") as bar:
        for _ in range(SHUFFLES):
            rotations = joint_rotation([one.shuffled(generator).fit for one in whitened]).rotations
            tests = [one.test @ own for one, own in zip(whitened, rotations, strict=True)]
            nulls.append({name: own.mean for name, own in _by_part(tests, parts, scorer).items()})
            bar.update()
    fitted = estimates(_by_part(common, parts, scorer), seed)
    shuffled = {name: over_shuffles([null[name] for null in nulls]) for name in fitted}
    grid = np.eye(len(common))
    for a, b in combinations(range(len(common)), 2):
        grid[a, b] = grid[b, a] = scorer.displacement(common[a], common[b]).mean
    return {
        "displacement": fitted["all"].value,
        "shared": fitted["shared"].value,
        "private": fitted["private"].value,
        "shuffled": shuffled["all"]["value"],
        "scores": {"fitted": fitted, "shuffled": shuffled},
        "pairs": grid,
        "by_axis": {"fitted": _by_axis(common), "shuffled": _by_axis(tests)},
    }


def _by_part(tests: Sequence[Tensor], parts: Mapping[str, slice], scorer: CosineScorer) -> dict[str, Samples]:
    found = {}
    for name, axes in parts.items():
        each = [scorer.displacement(a[:, axes], b[:, axes]) for a, b in combinations(tests, 2)]
        found[name] = Samples(torch.stack([one.values for one in each]).mean(0), each[0].units)
    return found | {"gap": found["shared"] - found["private"]}


def _by_axis(tests: Sequence[Tensor]) -> Tensor:
    return torch.stack([cosine(a.T, b.T) for a, b in combinations(tests, 2)]).mean(0)
