"""A score beside the scores that it gets when the data are permuted."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from interp.errors import InterpError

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


def p_value(score: float, nulls: ArrayLike) -> float:
    """The share of the nulls, and the score itself, that are as high. One that differs only by rounding is."""
    values = np.asarray(nulls, dtype=np.float64)
    if math.isnan(score) or np.isnan(values).any():
        raise InterpError("A score or one of its nulls is NaN, so it has no p-value.")
    return (1 + int((values >= score - _ROUNDING).sum())) / (1 + values.size)


def calibrate(score: float, nulls: ArrayLike) -> Calibration:
    """For a score whose best value is 1, after Gröger, Wen and Brbić (2026). The score counts among its own nulls."""
    p = p_value(score, nulls)
    pooled = np.sort(np.append(np.asarray(nulls, dtype=np.float64), score))
    threshold = float(pooled[math.ceil((1 - ALPHA) * len(pooled) - 1e-9) - 1])
    calibrated = min((score - threshold) / (1 - threshold), 1.0) if threshold < min(score, 1) else 0.0
    return Calibration(score, threshold, p, calibrated)
