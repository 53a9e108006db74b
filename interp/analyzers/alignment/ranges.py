"""A score over a few shuffles, which has a range where other figures have an interval."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from interp.report import with_interval


def over_shuffles(scores: ArrayLike) -> dict[str, float]:
    """Their mean and their range, which is wider than any one's interval over items."""
    values = np.asarray(scores)
    return {"value": values.mean(), "min": values.min(), "max": values.max()}


def bracketed(figure: Mapping[str, Any]) -> str:
    """With its interval or its range."""
    return with_interval({"low": figure.get("min"), "high": figure.get("max"), **figure}, ".3f")
