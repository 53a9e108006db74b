"""One figure with its bootstrap interval: a mean, or any function of several means over the same examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from interp.stats.bootstrap import percentile_interval, resampled_means


@dataclass(frozen=True)
class Estimate:
    """A figure and the ends of its 95% interval, which are None where the examples give no bounded one."""

    value: float
    low: float | None
    high: float | None


def estimate_mean(samples: ArrayLike, weights: ArrayLike | None = None, seed: int = 0) -> Estimate:
    values = np.asarray(samples, dtype=np.float64)
    weights = np.ones_like(values) if weights is None else np.asarray(weights, dtype=np.float64)
    return estimate_ratio([values * weights], [weights], seed)


def estimate_ratio(above: list[Any], below: list[Any], seed: int = 0) -> Estimate:
    """The product of the means `above` over that of the means `below`, with all resampled together.

    There is no interval if a denominator could be zero, which is when its own interval holds zero.
    """

    def product(factors: list[Any], mean: Callable[[Any], Any]) -> Any:
        return np.prod([mean(np.asarray(samples, dtype=np.float64)) for samples in factors], axis=0)

    value = float(product(above, np.mean) / product(below, np.mean))
    top, bottom = (product(side, lambda samples: resampled_means(samples, seed % 2**64)) for side in (above, below))
    spread = percentile_interval(bottom)
    if len(above[0]) < 2 or spread.low <= 0 <= spread.high:
        return Estimate(value, None, None)
    interval = percentile_interval(top[bottom != 0] / bottom[bottom != 0])
    return Estimate(value, float(interval.low), float(interval.high))
