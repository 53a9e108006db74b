"""Faithfulness, CPR and CMD (Mueller et al. 2025) from each prompt's metric. Nothing here runs a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.counterfactual.metrics import Metric, gap_is_negligible
from interp.stats import Estimate, estimate_from, resampled_ratio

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
        return self.resampled(self.full) is not None

    def of(self, values: Array) -> Array | None:
        """`[...]` from `[..., prompt]`."""
        return (values.mean(-1) - self.floor.mean()) / (self.full - self.floor).mean() if self.defined else None

    def resampled(self, values: Array) -> Array | None:
        """`[resample, ...]`: the same for each bootstrap sample of the prompts."""
        gains = np.moveaxis(values - self.floor, -1, 0)
        return resampled_ratio([gains], [self.full - self.floor], self.seed) if self.defined else None

    def over_prompts(self, values: Array, figure: Callable[[Array], Array] = np.asarray) -> Estimate | None:
        """A figure of `[..., prompt]` on this scale, with an interval over the prompts."""
        if (scaled := self.of(values)) is None:
            return None
        resampled = self.resampled(values)
        return estimate_from(figure(scaled), None if resampled is None else figure(resampled))

    def over_draws(self, values: Array, figure: Callable[[Array], Array] = np.asarray) -> Estimate | None:
        """Its mean for random circuits' `[draw, ..., prompt]`, with an interval over the draws."""
        scaled = self.of(values)
        return None if scaled is None else estimate_from(figure(scaled).mean(), figure(scaled))


def scored(values: Array, scales: dict[str, Scale]) -> dict[str, Any]:
    """One circuit's `[prompt]` on each scale."""
    return {"value": values.mean(), **{name: scale.over_prompts(values) for name, scale in scales.items()}}


def scored_draws(values: Array, scales: dict[str, Scale]) -> dict[str, Any]:
    """Random circuits' `[draw, prompt]` on each scale."""
    estimates = {name: scale.over_draws(values) for name, scale in scales.items()}
    return {"value": values.mean(), "values": values.mean(-1), **estimates}
