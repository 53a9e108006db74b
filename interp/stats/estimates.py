"""One figure with its bootstrap interval: a mean, or any function of several means over the same examples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from interp.stats.bootstrap import percentile_interval, resampled_ratio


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
    """The product of the means `above` over that of the means `below`, with the interval of `resampled_ratio`."""
    top, bottom = (np.prod([np.asarray(one, dtype=np.float64).mean() for one in side]) for side in (above, below))
    return estimate_from(top / bottom, resampled_ratio(above, below, seed))


def estimate_from(value: Any, draws: ArrayLike | None) -> Estimate:
    """A figure with the middle 95% of its draws, if there are several."""
    if draws is None or np.size(draws) < 2:
        return Estimate(float(value), None, None)
    interval = percentile_interval(draws)
    return Estimate(float(value), float(interval.low), float(interval.high))
