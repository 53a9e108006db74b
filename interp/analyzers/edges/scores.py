"""Faithfulness, CPR and CMD (Mueller et al. 2025) from each prompt's metric. Nothing here runs a model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.metrics import Metric, gap_is_negligible
from interp.stats import Interval, percentile_interval, resampled_means

Array = NDArray[np.float64]
PER_MILLE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
SHARES = np.array(PER_MILLE) / 1000


def sizes(total: int) -> list[int]:
    return [total * share // 1000 for share in PER_MILLE]


def cpr(curve: Array) -> Array:
    """The area under a curve `[..., share]` of faithfulness, on a linear axis."""
    return np.asarray(np.trapezoid(curve, SHARES))


def cmd(curve: Array) -> Array:
    """The area between the curve and 1."""
    return cpr(np.abs(1 - curve))


@dataclass(frozen=True)
class Scale:
    """Places a metric between a floor (0) and the whole model (1), as a ratio of means over prompts."""

    full: Array
    floor: Array
    metric: Metric
    seed: int

    @property
    def defined(self) -> bool:
        return not gap_is_negligible(float(self.full.mean()), float(self.floor.mean()), self.metric)

    @property
    def steady(self) -> bool:
        """Whether the gap keeps its sign when the prompts are resampled. If not, a ratio has no finite interval."""
        gaps = resampled_means(self.full - self.floor, self.seed)
        return len(self.full) > 1 and self.defined and bool((gaps * gaps.mean() > 0).mean() >= 0.975)

    def of(self, values: Array) -> Array | None:
        """`[...]` from `[..., prompt]`."""
        return (values.mean(-1) - self.floor.mean()) / (self.full - self.floor).mean() if self.defined else None

    def resampled(self, values: Array) -> Array | None:
        """`[resample, ...]`: the same for each bootstrap sample of the prompts."""
        if not self.steady:
            return None
        gains = resampled_means(np.moveaxis(values - self.floor, -1, 0), self.seed)
        gaps = resampled_means(self.full - self.floor, self.seed)
        return (gains[gaps != 0].T / gaps[gaps != 0]).T


def spread(draws: Array | None) -> Interval | None:
    """The middle 95% over the first axis, if there are several draws."""
    return None if draws is None or len(draws) < 2 else percentile_interval(draws)


def scored(values: Array, scales: dict[str, Scale]) -> dict[str, Any]:
    """One circuit's `[prompt]` on each scale, with intervals over prompts."""
    found: dict[str, Any] = {"value": values.mean()}
    for name, scale in scales.items():
        found |= {name: scale.of(values), f"{name}_interval": spread(scale.resampled(values))}
    return found


def scored_draws(values: Array, scales: dict[str, Scale]) -> dict[str, Any]:
    """Random circuits' `[draw, prompt]` on each scale: their mean, with an interval over the draws."""
    found: dict[str, Any] = {"value": values.mean(), "values": values.mean(-1)}
    for name, scale in scales.items():
        found |= {name: scale.of(values.mean(0)), f"{name}_interval": spread(scale.of(values))}
    return found
