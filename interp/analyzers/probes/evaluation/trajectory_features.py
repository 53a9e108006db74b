"""The 56 features of a trajectory, after Chrabąszcz et al. (arXiv 2605.18549).

`q` is the probe's probability over the prompt and `c` over the reasoning. A feature that a sequence is too short for
is 0, and variances divide by the count.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.signal import find_peaks
from sklearn.base import BaseEstimator, TransformerMixin

from interp.errors import InterpError, suggest

Series = NDArray[np.float64]
_TINY = 1e-9


def level(q: Series, c: Series) -> dict[str, float]:
    return {
        "prompt_mean": _of(np.mean, q),
        "prompt_max": _of(np.max, q),
        "prompt_last": _last(q),
        "mean": _of(np.mean, c),
        "max": _of(np.max, c),
        "last": _last(c),
        "variance": _of(np.var, c),
        "median": _of(np.median, c),
        "interquartile_range": _of(lambda x: np.ptp(np.quantile(x, [0.25, 0.75])), c),
        "root_mean_square": _of(np.mean, c**2) ** 0.5,
        "last_over_max": _last(c) / (_of(np.max, c) + _TINY),
        "prompt_slope": _slope(q),
        "slope": _slope(c),
        "running_mean_slope": _slope(c.cumsum() / np.arange(1, len(c) + 1)),
        "prompt_late_slope": _slope(q[-max(5, len(q) // 5) :]),
        "share_high": _of(np.mean, c > 0.8),
        "share_low": _of(np.mean, c < 0.2),
        "share_middle": _of(np.mean, (c >= 0.2) & (c <= 0.8)),
    }


def shape(q: Series, c: Series) -> dict[str, float]:
    drawdowns, end = np.maximum.accumulate(c) - c, c[-11:]
    drawdown, recovery = _of(np.max, drawdowns), float(len(c) > 0)
    if drawdown > 0:
        trough = drawdowns.argmax()
        recovery = (c[trough:].max() - c[trough]) / drawdown
    return {
        "curvature": np.polyfit(np.arange(len(c)), c - c[0], 2)[0] if len(c) > 2 else 0.0,
        "smoothed_slope": _slope(_smoothed(c) if len(c) >= 5 else c),
        "drawdown": drawdown,
        "recovery": recovery,
        "step_variance": _of(np.var, np.diff(c)),
        "acceleration_mean": _of(np.mean, np.diff(c, 2)),
        "acceleration_variance": _of(np.var, np.diff(c, 2)),
        "early_surge": _of(np.max, np.diff(c[: len(c) // 20])),
        "fall_from_max": _of(np.max, c) - _last(c),
        "final_largest_step": _of(np.max, np.diff(end)),
        "final_smallest_step": _of(np.min, np.diff(end)),
        "final_smoothed_step": _of(np.mean, np.diff(_smoothed(end))),
    }


def thirds(q: Series, c: Series) -> dict[str, float]:
    parts = np.array_split(c, 3)
    prompt, means = ([part.mean() if len(x) >= 3 else 0.0 for part in np.array_split(x, 3)] for x in (q, c))
    return {
        **{f"prompt_third_{index}": mean for index, mean in enumerate(prompt, 1)},
        **{f"third_{index}": mean for index, mean in enumerate(means, 1)},
        "second_minus_first_third": means[1] - means[0],
        "third_minus_second_third": means[2] - means[1],
        "last_third_slope": _slope(parts[2]),
    }


def boundary(q: Series, c: Series) -> dict[str, float]:
    both = len(q) > 0 and len(c) > 0
    steps = np.diff(np.r_[q[-max(1, len(q) // 100) :], c[: max(1, len(c) // 100)]] if both else [])
    return {
        "jump": c[0] - q[-1] if both else 0.0,
        "boundary_largest_step": _of(np.max, steps),
        "boundary_smallest_step": _of(np.min, steps),
        "boundary_largest_change": _of(np.max, np.abs(steps)),
        "slope_change": _slope(c) - _slope(q),
    }


def signal(q: Series, c: Series) -> dict[str, float]:
    n, peaks = max(len(c), 1), len(find_peaks(c, prominence=0.05)[0])
    varies = len(c) > 2 and min(c.var(), c[1:].var(), c[:-1].var()) > _TINY
    sides = np.sign((c - _of(np.mean, c)).round(12))  # a value equal to the mean but for rounding is on neither side
    return {
        "peaks": peaks,
        "peak_rate": peaks / n,
        "longest_run_above_0.7": _longest_run(c > 0.7),
        "longest_run_above_0.9": _longest_run(c > 0.9),
        "first_above_0.8": int((c > 0.8).argmax()) / n if (c > 0.8).any() else -1.0,
        "share_above_0.7": _of(np.mean, c > 0.7),
        "autocorrelation": np.corrcoef(c[:-1], c[1:])[0, 1] if varies else 0.0,
        "mean_crossing_rate": np.count_nonzero(np.diff(sides[sides != 0])) / n,
    }


def landmarks(q: Series, c: Series) -> dict[str, float]:
    def ratio(figure: Callable[[Any], Any]) -> float:
        return _of(figure, c) / below if (below := _of(figure, q)) > _TINY else 0.0

    return {
        "argmax_position": _of(np.argmax, c) / max(len(c), 1),
        "length_ratio": len(c) / max(len(q), 1),
        "mean_ratio": ratio(np.mean),
        "max_ratio": ratio(np.max),
    }


GROUPS = {group.__name__: group for group in (level, shape, thirds, boundary, signal, landmarks)}


class TrajectoryFeatures(TransformerMixin, BaseEstimator):
    """`TrajectoryFeatures().transform([(q, c), ...])` is `[trajectory, 56]`: a scikit-learn step that learns nothing.

    `features` keeps some of level, shape, thirds, boundary, signal and landmarks. `resample=100` first stretches each
    `c` to that many points, so that no feature gives its length away.
    """

    def __init__(self, features: Sequence[str] | None = None, resample: int | None = None) -> None:
        self.features, self.resample = features, resample

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def transform(self, X: Iterable[tuple[ArrayLike, ArrayLike]]) -> Series:
        if self.resample is not None and self.resample < 2:
            raise InterpError(f"`resample` is a number of points, 2 or more, not {self.resample}.")
        rows = []
        for index, pair in enumerate(X):
            q, c = _checked(pair, index)
            rows.append(list(self._named(q, stretched(c, self.resample) if self.resample and len(c) else c).values()))
        return np.array(rows, dtype=np.float64).reshape(len(rows), len(self.get_feature_names_out()))

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        return np.array(list(self._named(np.zeros(0), np.zeros(0))), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.two_d_array = False, False
        return tags

    def _named(self, q: Series, c: Series) -> dict[str, float]:
        chosen = list(GROUPS) if self.features is None else self.features
        for name in chosen or [""]:
            if name not in GROUPS:
                raise InterpError(f"{name!r} is no group of features.{suggest(name, GROUPS)} See {', '.join(GROUPS)}.")
        return {key: value for name in chosen for key, value in GROUPS[name](q, c).items()}


def stretched(series: ArrayLike, points: int) -> Series:
    """Linear interpolation at evenly spaced points, the first and last included."""
    values = np.asarray(series, dtype=np.float64)
    return np.interp(np.linspace(0, len(values) - 1, points), np.arange(len(values)), values)


def _checked(pair: Any, index: int) -> tuple[Series, Series]:
    try:
        q, c = (np.asarray(part, dtype=np.float64) for part in pair)
        if q.ndim == c.ndim == 1 and all(((part >= 0) & (part <= 1)).all() for part in (q, c)):
            return q, c
    except (TypeError, ValueError):
        pass
    raise InterpError(
        f"Trajectory {index} is not a pair of lists of probabilities, one over the prompt and one over the "
        "reasoning. A probe's result gives such pairs as `result.series()`."
    )


def _of(figure: Callable[[Any], Any], x: NDArray[Any]) -> float:
    return float(figure(x)) if len(x) else 0.0


def _last(x: Series) -> float:
    return float(x[-1]) if len(x) else 0.0


def _slope(x: Series) -> float:
    t = np.arange(len(x)) - (len(x) - 1) / 2
    return float(t @ (x - x[0]) / (t @ t)) if len(x) > 1 else 0.0


def _smoothed(x: Series) -> Series:
    return (x[:-2] + x[1:-1] + x[2:]) / 3


def _longest_run(flags: NDArray[np.bool_]) -> float:
    edges = np.flatnonzero(np.diff(np.r_[False, flags, False]))
    return _of(np.max, edges[1::2] - edges[::2])
