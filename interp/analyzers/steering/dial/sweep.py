"""An adapter's response to its control on held-out pairs, beside FiLM's and that of random directions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from interp.analyzers.steering.dial.training import CONTROLS
from interp.analyzers.steering.evaluation import SteerEvaluation, SteerScores
from interp.analyzers.steering.steer import Steer, random_steers
from interp.stats import estimate_mean

FAR = 1e4
LEVELS = sorted([0.0, *(sign * level for sign in (-1, 1) for level in (*CONTROLS, FAR))])
"""In units of the temperature."""
EDGE = max(CONTROLS)
_RANDOM = 3


def sweeps(evaluation: SteerEvaluation, adapters: Mapping[str, Steer], temperature: float, seed: int) -> dict[str, Any]:
    """By name: each adapter at every level, and random versions of the first at the ends of the trained range."""
    scrambled = random_steers(next(iter(adapters.values())), _RANDOM, seed)
    plan = {name: (adapter, LEVELS) for name, adapter in adapters.items()}
    plan |= {f"random_{index}": (one, [-EDGE, 0.0, EDGE]) for index, one in enumerate(scrambled, 1)}
    steers = [steer.at_strength(level * temperature) for steer, levels in plan.values() for level in levels]
    outcomes = iter(evaluation.outcomes(steers))
    return {
        name: _response({level: next(outcomes) for level in levels}, temperature) for name, (_, levels) in plan.items()
    }


def _response(outcomes: Mapping[float, SteerScores], temperature: float) -> dict[str, Any]:
    gaps = {level: outcome.effect["gaps"].numpy() for level, outcome in outcomes.items()}
    trained = [level for level in outcomes if abs(level) <= EDGE]
    swings = gaps[EDGE] - gaps[-EDGE]
    points = [
        {
            "control": level * temperature,
            "gap": gaps[level].mean(),
            "shift": estimate_mean(gaps[level] - gaps[0.0]),
            "preferred": (gaps[level] > 0).mean(),
            "losses": outcome.effect["losses"],
            "largest": outcome.effect["largest"],
            "cost": outcome.cost,
        }
        for level, outcome in outcomes.items()
    ]
    return {
        "swing": estimate_mean(swings),
        "pairs_that_rise": (swings > 0).mean(),
        "spearman": _rank_correlation(trained, [gaps[level].mean() for level in trained]),
        "points": points,
    }


def _rank_correlation(levels: Sequence[float], gaps: Sequence[float]) -> float | None:
    return float(spearmanr(levels, gaps).statistic) if np.ptp(gaps) else None
