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

    @property
    def at_least(self) -> float:
        """The lower end of the interval, or the value where there is none."""
        return self.value if self.low is None else self.low

    @property
    def at_most(self) -> float:
        return self.value if self.high is None else self.high

    def clears(self, other: "Estimate | None") -> bool:
        """Whether it lies above another estimate, with all of both intervals. It does not clear a missing one."""
        return other is not None and self.at_least > other.at_most

    def is_under(self, other: "Estimate | None") -> bool:
        return other is not None and other.clears(self)


@dataclass(frozen=True)
class Controlled(Estimate):
    """An estimate with that of its control."""

    control: Estimate | None


def estimate_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """An estimate as the columns `name`, `name_low` and `name_high` of a table."""
    value, low, high = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def estimate_mean(samples: ArrayLike, weights: ArrayLike | None = None, seed: int = 0) -> Estimate:
    values = np.asarray(samples, dtype=np.float64)
    weights = np.ones_like(values) if weights is None else np.asarray(weights, dtype=np.float64)
    return estimate_ratio([values * weights], [weights], seed)


def estimate_ratio(above: list[Any], below: list[Any], seed: int = 0) -> Estimate:
    """The product of the means `above` over that of the means `below`, with the interval of `resampled_ratio`."""
    top, bottom = (np.prod([np.asarray(one, dtype=np.float64).mean() for one in side]) for side in (above, below))
    return estimate_from(top / bottom, resampled_ratio(above, below, seed))


def across_draws(estimate: Estimate, figures: ArrayLike, bounds: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """The estimate of a mean over a few random draws, such as permutations, whose own `figures` vary too.

    Its interval over examples is widened, in quadrature, by Student's t for that mean. One draw gives no interval.
    """
    from scipy.special import stdtrit

    values = np.asarray(figures, dtype=np.float64)
    if len(values) < 2 or estimate.low is None or estimate.high is None:
        return Estimate(estimate.value, None, None)
    margin = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    below, above = (float(np.hypot(end - estimate.value, margin)) for end in (estimate.low, estimate.high))
    return Estimate(estimate.value, max(estimate.value - below, bounds[0]), min(estimate.value + above, bounds[1]))


def estimate_from(value: Any, draws: ArrayLike | None) -> Estimate:
    """A figure with the middle 95% of its draws, if there are several."""
    if draws is None or np.size(draws) < 2:
        return Estimate(float(value), None, None)
    interval = percentile_interval(draws)
    return Estimate(float(value), float(interval.low), float(interval.high))
