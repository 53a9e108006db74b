"""Percentile bootstrap intervals for means, and for anything computed from several means."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 2000
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Interval:
    """The ends of a 95% interval, with the shape of the statistic."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]


def resampled_means(samples: ArrayLike, seed: int = 0) -> NDArray[np.float64]:
    """`[resample, ...]` from `[sample, ...]`. One seed and sample count give the same resamples, so the
    results of several calls are paired and can be combined, as in a ratio of means."""
    values = np.asarray(samples, dtype=np.float64)
    count = len(values)
    drawn = np.random.default_rng(seed).integers(count, size=(RESAMPLES, count)) + count * np.arange(RESAMPLES)[:, None]
    times_drawn = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    return np.einsum("rs,s...->r...", times_drawn / count, values)


def percentile_interval(draws: ArrayLike) -> Interval:
    """The middle 95% of `[draw, ...]`."""
    low, high = np.quantile(np.asarray(draws, dtype=np.float64), [0.025, 0.975], axis=0)
    return Interval(low, high)


def mean_interval(samples: ArrayLike, seed: int = 0) -> Interval | None:
    """A 95% interval for the mean over the first axis; None for a single sample, which gives no spread."""
    values = np.asarray(samples, dtype=np.float64)
    return percentile_interval(resampled_means(values, seed)) if len(values) > 1 else None


def resampled_ratio(
    above: Sequence[ArrayLike], below: Sequence[ArrayLike], seed: int = 0
) -> NDArray[np.float64] | None:
    """`[resample, ...]`: the product of the means `above` `[sample, ...]` over that of the means `below` `[sample]`.

    None for a single sample, and if the denominator could be zero, which is when its own interval holds zero.
    """
    top, bottom = (np.prod([resampled_means(samples, seed) for samples in side], axis=0) for side in (above, below))
    spread = percentile_interval(bottom)
    if np.size(below[0]) < 2 or spread.low <= 0 <= spread.high:
        return None
    return (top[bottom != 0].T / bottom[bottom != 0]).T
