"""An adapter's response to its control on held-out pairs, beside FiLM's and that of random directions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import spearmanr

from interp.analyzers.fitting.steer import Steer, random_steers
from interp.analyzers.steering.dial.pairs import PreferenceScores
from interp.analyzers.steering.dial.training import CONTROLS
from interp.analyzers.steering.evaluation import Cost, SteerEvaluation, SteerScores
from interp.stats import Estimate, estimate_mean

FAR = 1e4
LEVELS = sorted([0.0, *(sign * level for sign in (-1, 1) for level in (*CONTROLS, FAR))])
"""In units of the temperature."""
EDGE = max(CONTROLS)
_RANDOM = 3


@dataclass(frozen=True, kw_only=True)
class ControlPoint:
    """An adapter at one value of its control."""

    control: float
    gap: float
    shift: Estimate
    preferred: float
    """The share of pairs whose positive continuation is the likelier."""
    losses: list[float]
    largest: float
    cost: dict[str, Cost]

    @property
    def kl(self) -> float:
        """In the genre that suffers most."""
        return max(cost.kl.value for cost in self.cost.values())


@dataclass(frozen=True)
class ControlResponse:
    """An adapter over its controls. The swing is the change in the gap across the trained range."""

    swing: Estimate
    pairs_that_rise: float
    spearman: float | None
    points: list[ControlPoint]


def sweeps(
    evaluation: SteerEvaluation[PreferenceScores], adapters: Mapping[str, Steer], temperature: float, seed: int
) -> dict[str, ControlResponse]:
    """By name: each adapter at every level, and random versions of the first at the ends of the trained range."""
    scrambled = random_steers(next(iter(adapters.values())), _RANDOM, seed)
    plan = {name: (adapter, LEVELS) for name, adapter in adapters.items()}
    plan |= {f"random_{index}": (one, [-EDGE, 0.0, EDGE]) for index, one in enumerate(scrambled, 1)}
    steers = [steer.at_strength(level * temperature) for steer, levels in plan.values() for level in levels]
    outcomes = iter(evaluation.outcomes(steers))
    return {
        name: _response({level: next(outcomes) for level in levels}, temperature) for name, (_, levels) in plan.items()
    }


def _response(outcomes: Mapping[float, SteerScores[PreferenceScores]], temperature: float) -> ControlResponse:
    gaps = {level: outcome.effect.gaps for level, outcome in outcomes.items()}
    trained = [level for level in outcomes if abs(level) <= EDGE]
    swings = gaps[EDGE] - gaps[-EDGE]
    points = [
        ControlPoint(
            control=level * temperature,
            gap=gaps[level].mean(),
            shift=estimate_mean(gaps[level] - gaps[0.0]),
            preferred=(gaps[level] > 0).mean(),
            losses=outcome.effect.losses,
            largest=outcome.effect.largest,
            cost=outcome.cost,
        )
        for level, outcome in outcomes.items()
    ]
    spearman = _rank_correlation(trained, [gaps[level].mean() for level in trained])
    return ControlResponse(estimate_mean(swings), float((swings > 0).mean()), spearman, points)


def _rank_correlation(levels: Sequence[float], gaps: Sequence[float]) -> float | None:
    return float(spearmanr(levels, gaps).statistic) if np.ptp(gaps) else None
