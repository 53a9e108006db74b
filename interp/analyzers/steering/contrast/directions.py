"""What paired differences of activations say: how many dimensions they fill, and how groups' directions relate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.stats import class_codes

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


def cosines(vectors: Float[Tensor, "group d"]) -> Float[Tensor, "group group"]:
    units = torch.nn.functional.normalize(vectors.double(), dim=-1)
    return units @ units.T


@dataclass(frozen=True)
class Organisation:
    gain: float
    """The mean cosine of groups that share a factor's level, minus that of groups that do not."""
    p: float
    """The share of shuffles of the levels over the groups that gain as much."""


def organisation(similarity: Float[Tensor, "group group"], levels: Sequence[str], seed: int) -> Organisation | None:
    """None unless some groups share a level and some do not."""
    first, second = np.triu_indices(len(levels), 1)
    values, codes = similarity.numpy()[first, second], class_codes(levels)

    def gain(assigned: np.ndarray) -> float:
        shared = assigned[first] == assigned[second]
        return float(values[shared].mean() - values[~shared].mean())

    if not 1 < len(set(levels)) < len(levels):
        return None
    random, observed = np.random.default_rng(seed), gain(codes)
    as_large = sum(gain(random.permutation(codes)) >= observed - 1e-12 for _ in range(_PERMUTATIONS))
    return Organisation(observed, (1 + as_large) / (1 + _PERMUTATIONS))
