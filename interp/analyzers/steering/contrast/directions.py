"""The geometry of paired activation differences: their dimensionality, and how levels' directions relate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.stats import class_codes, p_value

TOP = (1, 2, 4, 8)
_PERMUTATIONS = 2000


def top_shares(differences: Float[Tensor, "pair d"]) -> list[float | None]:
    """The share of the uncentred differences' energy in their first 1, 2, 4 and 8 singular vectors."""
    energy = torch.linalg.svdvals(differences.double()).square()
    return [float(energy[:count].sum() / energy.sum()) if energy.any() else None for count in TOP]


def sign_flipped(differences: Float[Tensor, "pair d"], count: int, seed: int) -> Float[Tensor, "count d"]:
    """Mean differences after swapping the two sides of randomly chosen pairs."""
    signs = torch.randint(2, (count, len(differences)), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return signs.to(differences) @ differences / len(differences)


def cosines(vectors: Float[Tensor, "level d"]) -> Float[Tensor, "level level"]:
    units = torch.nn.functional.normalize(vectors.double(), dim=-1)
    return units @ units.T


@dataclass(frozen=True)
class Organisation:
    gain: float
    """The mean cosine of directions that share a factor's level, minus that of directions that do not."""
    p: float
    """The share of shuffles of the levels over the directions that gain as much."""


def organisation(similarity: Float[Tensor, "level level"], levels: Sequence[str], seed: int) -> Organisation | None:
    """None unless some directions share a level and some do not."""
    first, second = np.triu_indices(len(levels), 1)
    values, codes = similarity.numpy()[first, second], class_codes(levels)

    def gain(assigned: np.ndarray) -> float:
        shared = assigned[first] == assigned[second]
        return float(values[shared].mean() - values[~shared].mean())

    if not 1 < len(set(levels)) < len(levels):
        return None
    random, observed = np.random.default_rng(seed), gain(codes)
    nulls = [gain(random.permutation(codes)) for _ in range(_PERMUTATIONS)]
    return Organisation(observed, p_value(observed, nulls))
