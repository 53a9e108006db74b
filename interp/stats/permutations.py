"""A score beside the scores that it gets when the data are permuted."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.errors import InterpError
from interp.stats.bootstrap import Interval, percentile_interval

ALPHA = 0.05
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Calibration:
    score: float
    threshold: float
    """What the score must exceed to be significant at 5%."""
    p: float
    calibrated: float
    """How far the score lies from the threshold towards 1, from 0 to 1."""


@dataclass(frozen=True)
class PermutationTest:
    value: float
    control: Interval
    """The middle 95% under shuffled labels."""
    p: float


def with_shuffles(labels: NDArray[np.int64], count: int, seed: int) -> NDArray[np.int64]:
    """The labels, and under them `count` permutations."""
    return np.vstack([labels, np.random.default_rng(seed).permuted(np.tile(labels, (count, 1)), axis=1)])


def against_shuffles(figures: NDArray[np.float64]) -> PermutationTest:
    """The figure of each row of `with_shuffles`: the first, among the others."""
    return PermutationTest(float(figures[0]), percentile_interval(figures[1:]), p_value(figures[0], figures[1:]))


def p_value(score: float, nulls: ArrayLike) -> float:
    """The share of the nulls, and the score itself, that are as high. One that differs only by rounding is."""
    values = np.asarray(nulls, dtype=np.float64)
    if math.isnan(score) or np.isnan(values).any():
        raise InterpError("A score or one of its nulls is NaN, so it has no p-value.")
    return (1 + int((values >= score - _ROUNDING).sum())) / (1 + values.size)


def p_of_largest(scores: ArrayLike, nulls: ArrayLike) -> float:
    """That any of `scores` `[k]` lies as far out among its own `nulls` `[draw, k]`, allowing for there being many."""
    pooled = np.vstack([np.asarray(scores, dtype=np.float64), np.asarray(nulls, dtype=np.float64)])
    spread = pooled.std(0)
    furthest = (np.abs(pooled - pooled.mean(0)) / np.where(spread > 1e-6 * spread.max(), spread, np.inf)).max(1)
    return p_value(furthest[0], furthest[1:])


def calibrate(score: float, nulls: ArrayLike) -> Calibration:
    """For a score whose best value is 1, after Gröger, Wen and Brbić (2026). The score counts among its own nulls."""
    p = p_value(score, nulls)
    pooled = np.sort(np.append(np.asarray(nulls, dtype=np.float64), score))
    threshold = float(pooled[math.ceil((1 - ALPHA) * len(pooled) - 1e-9) - 1])
    calibrated = min((score - threshold) / (1 - threshold), 1.0) if threshold < min(score, 1) else 0.0
    return Calibration(score, threshold, p, calibrated)
