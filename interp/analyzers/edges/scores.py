"""Faithfulness, CPR and CMD (Mueller et al. 2025) from each prompt's metric. Nothing here runs a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from interp.analyzers.counterfactual.metrics import Metric, gap_is_negligible
from interp.stats import Estimate, Floats, estimate_from, resampled_ratio
from interp.store import Omittable

PER_MILLE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
SHARES = np.array(PER_MILLE) / 1000


def sizes(total: int) -> list[int]:
    return [total * share // 1000 for share in PER_MILLE]


def cpr(curve: Floats) -> Floats:
    """The area under a curve `[..., share]` of faithfulness, on a linear axis."""
    return np.asarray(np.trapezoid(curve, SHARES))


def cmd(curve: Floats) -> Floats:
    """The area between the curve and 1."""
    return cpr(np.abs(1 - curve))


@dataclass(frozen=True)
class Scale:
    """Places a metric between a floor (0) and the whole model (1), as a ratio of means over prompts."""

    full: Floats
    floor: Floats
    metric: Metric
    seed: int

    @property
    def defined(self) -> bool:
        return not gap_is_negligible(float(self.full.mean()), float(self.floor.mean()), self.metric)

    @property
    def steady(self) -> bool:
        """Whether the gap keeps its sign when the prompts are resampled. If not, a ratio has no finite interval."""
        return self.resampled(self.full) is not None

    def of(self, values: Floats) -> Floats | None:
        """`[...]` from `[..., prompt]`."""
        return (values.mean(-1) - self.floor.mean()) / (self.full - self.floor).mean() if self.defined else None

    def resampled(self, values: Floats) -> Floats | None:
        """`[resample, ...]`: the same for each bootstrap sample of the prompts."""
        gains = np.moveaxis(values - self.floor, -1, 0)
        return resampled_ratio([gains], [self.full - self.floor], self.seed) if self.defined else None

    def over_prompts(self, values: Floats, figure: Callable[[Floats], Floats] = np.asarray) -> Estimate | None:
        """A figure of `[..., prompt]` on this scale, with an interval over the prompts."""
        if (scaled := self.of(values)) is None:
            return None
        resampled = self.resampled(values)
        return estimate_from(figure(scaled), None if resampled is None else figure(resampled))

    def over_draws(self, values: Floats, figure: Callable[[Floats], Floats] = np.asarray) -> Estimate | None:
        """Its mean for random circuits' `[draw, ..., prompt]`, with an interval over the draws."""
        scaled = self.of(values)
        return None if scaled is None else estimate_from(figure(scaled).mean(), figure(scaled))


@dataclass(frozen=True, kw_only=True)
class CircuitScore:
    """The metric that a circuit keeps, or that random circuits of one size keep on average."""

    share: Omittable[float] = None
    size: Omittable[int] = None
    """How many parts were chosen."""
    kept: float
    """How many of them lie on a route to the logits."""
    value: float
    values: Omittable[Floats] = None
    """For random circuits, that of each."""
    faithfulness: Estimate | None
    ratio: Estimate | None


def score_circuits(values: Floats, kept: float, scale: Scale) -> CircuitScore:
    """From one circuit's metric `[prompt]`, or that of random circuits `[draw, prompt]`."""
    drawn, from_zero = values.ndim > 1, replace(scale, floor=np.zeros_like(scale.full))
    faithfulness, ratio = (one.over_draws(values) if drawn else one.over_prompts(values) for one in (scale, from_zero))
    each = values.mean(-1) if drawn else None
    return CircuitScore(kept=kept, value=values.mean(), values=each, faithfulness=faithfulness, ratio=ratio)
