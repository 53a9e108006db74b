"""A score beside the scores that it gets when the data are permuted."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05


@dataclass(frozen=True)
class Calibration:
    score: float
    threshold: float
    """What the score must exceed to be significant at 5%."""
    p: float
    calibrated: float
    """How far the score lies from the threshold towards 1, from 0 to 1."""


def calibrate(score: float, nulls: ArrayLike) -> Calibration:
    """For a score whose best value is 1, after Gröger, Wen and Brbić (2026). The score counts among its own nulls."""
    pooled = np.sort(np.append(np.asarray(nulls, dtype=np.float64), score))
    threshold = float(pooled[math.ceil((1 - ALPHA) * len(pooled) - 1e-9) - 1])
    calibrated = min((score - threshold) / (1 - threshold), 1.0) if threshold < min(score, 1) else 0.0
    return Calibration(score, threshold, float((pooled >= score).mean()), calibrated)
