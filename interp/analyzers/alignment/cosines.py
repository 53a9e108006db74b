"""The three cosines between two aligned spaces, and intervals that resample items rather than pairs."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from interp.report import with_interval
from interp.stats import Estimate, Ints, percentile_interval, resampled_means

Key = TypeVar("Key")
Vectors = Float[Tensor, "... item r"]
KINDS = ("displacement", "pointwise", "offset")
_PAIRS = 10_000
_ZERO = 1e-5
"""A difference shorter than this share of the vectors' length is rounding, and has no direction."""


@dataclass(frozen=True)
class Samples:
    """Scores of items or of pairs of items, with the groups that a bootstrap resamples."""

    values: Float[Tensor, "sample"]
    units: Ints
    """`[sample, 1 or 2]`: the groups whose items each value comes from."""

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    def __sub__(self, other: "Samples") -> "Samples":
        return replace(self, values=self.values - other.values)


@dataclass(frozen=True)
class CosineScorer:
    """Scores alignments by three cosines, all on the same pairs of held-out items."""

    groups: Ints
    """`[..., item]`; a leading axis counts folds."""
    first: Ints
    second: Ints

    @classmethod
    def of(cls, groups: Ints, seed: int) -> "CosineScorer":
        """Up to 10,000 distinct unordered pairs, less those within one group, whose difference may be nothing."""
        count = groups.shape[-1]
        total = count * (count - 1) // 2
        drawn = np.random.default_rng(seed).choice(total, min(_PAIRS, total), replace=False)
        first = ((1 + np.sqrt(1 + 8 * drawn)) // 2).astype(np.int64)
        second = drawn - first * (first - 1) // 2
        apart = np.atleast_2d(groups[..., first] != groups[..., second]).all(0)
        return cls(groups, first[apart], second[apart])

    def pointwise(self, a: Vectors, b: Vectors) -> Samples:
        return Samples(cosine(a, b).flatten(), self.groups.reshape(-1, 1))

    def displacement(self, a: Vectors, b: Vectors) -> Samples:
        return self._paired(cosine(*(x[..., self.first, :] - x[..., self.second, :] for x in (a, b))))

    def offset(self, a: Vectors, b: Vectors) -> Samples:
        offsets = a - b
        offsets = offsets * (offsets.norm(dim=-1, keepdim=True) > _ZERO * a.norm(dim=-1).mean())
        return self._paired(cosine(offsets[..., self.first, :], offsets[..., self.second, :]))

    def __call__(self, a: Vectors, b: Vectors) -> dict[str, Samples]:
        return {kind: getattr(self, kind)(a, b) for kind in KINDS}

    def _paired(self, values: Tensor) -> Samples:
        units = np.stack([self.groups[..., self.first], self.groups[..., self.second]], -1)
        return Samples(values.flatten(), units.reshape(-1, 2))


def cosine(a: Float[Tensor, "... d"], b: Float[Tensor, "... d"]) -> Float[Tensor, "..."]:
    """0 for a zero vector."""
    return torch.linalg.vecdot(a, b) / (a.norm(dim=-1) * b.norm(dim=-1)).clamp_min(torch.finfo(a.dtype).tiny)


def estimates(samples: Mapping[Key, Samples], seed: int) -> dict[Key, Estimate]:
    """Each mean, with a bootstrap over groups.

    A mean over pairs moves twice as much with an item as a mean over items does, so a pair counts for both its
    items, with its deviation from the mean doubled (the Hájek projection of a U-statistic).
    """
    present = np.unique(np.concatenate([one.units.ravel() for one in samples.values()]))
    columns = []
    for one in samples.values():
        arity, units = one.units.shape[1], np.searchsorted(present, one.units.ravel())
        deviations = np.repeat(arity * (one.values.numpy() - one.mean), arity)
        columns.append([np.bincount(units, weights, len(present)) for weights in (deviations, None)])
    totals, counts = np.moveaxis(resampled_means(np.moveaxis(np.array(columns), -1, 0), seed), -1, 0)
    spread = percentile_interval(np.divide(totals, counts, out=np.zeros_like(totals), where=counts > 0))
    return {
        key: Estimate(one.mean, one.mean + float(low), one.mean + float(high))
        for (key, one), low, high in zip(samples.items(), spread.low, spread.high, strict=True)
    }


def centroids(x: Float[Tensor, "item d"], classes: Ints) -> Float[Tensor, "class d"]:
    """In the order of the classes' codes, of which only those that occur count."""
    _, codes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    sums = torch.zeros(len(sizes), x.shape[1], dtype=torch.float64).index_add_(0, torch.from_numpy(codes), x.double())
    return sums / torch.from_numpy(sizes)[:, None]


@dataclass(frozen=True)
class ShuffledRange:
    """A score's mean and range over shuffles, which is wider than any one's interval over items."""

    value: float
    min: float
    max: float

    @classmethod
    def of(cls, scores: ArrayLike) -> "ShuffledRange":
        values = np.asarray(scores)
        return cls(values.mean(), values.min(), values.max())


def bracketed(figure: Estimate | ShuffledRange) -> str:
    """With its interval or its range."""
    return with_interval(figure if isinstance(figure, Estimate) else Estimate(*astuple(figure)), ".3f")
