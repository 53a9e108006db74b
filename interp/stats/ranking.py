"""How well scores tell two classes apart, with intervals from resampling whole groups."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.errors import InterpError
from interp.stats.bootstrap import percentile_interval
from interp.stats.donors import class_codes
from interp.stats.estimates import Estimate

DRAWS = 1000
Floats = NDArray[np.float64]


class Ranking:
    """`Ranking(labels, groups).auroc(scores)`. Every figure uses the same resamples, so differences are paired.

    Scores are `[example]`, or `[run, example]` for the mean figure of several runs. Both classes must be present;
    a resample that lacks one is left out.
    """

    def __init__(
        self, labels: ArrayLike, groups: Sequence[Hashable] | None = None, seed: int = 0, draws: int = DRAWS
    ) -> None:
        self.labels = np.asarray(labels, dtype=bool)
        codes = np.arange(len(self.labels)) if groups is None else class_codes(groups)
        count = int(codes.max()) + 1
        drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), draws if count > 1 else 0)
        # The first row of weights is the sample itself.
        weights = np.vstack([np.ones((1, count), np.float32), drawn], dtype=np.float32)[:, codes]
        self._weights = weights[weights[:, self.labels].any(1) & weights[:, ~self.labels].any(1)]

    def auroc(self, scores: ArrayLike) -> Estimate:
        return _estimate(self._aurocs(scores))

    def gain(self, scores: ArrayLike, baseline: ArrayLike) -> Estimate:
        """The AUROC of `scores` minus that of `baseline`."""
        return _estimate(self._aurocs(scores) - self._aurocs(baseline))

    def average_precision(self, scores: ArrayLike) -> Estimate:
        def of(run: Floats) -> Floats:
            positive, negative = self._by_score(run)
            called = (positive + negative).cumsum(1)
            return (positive * positive.cumsum(1) / np.maximum(called, 1)).sum(1) / positive.sum(1)

        return _estimate(np.mean([of(run) for run in _runs(scores)], axis=0))

    def f1(self, predicted: ArrayLike) -> Estimate:
        calls = np.atleast_2d(np.asarray(predicted, dtype=bool)).T
        called, actual = self._weights @ calls, self._weights @ self.labels[:, None]
        return _estimate((2 * (self._weights @ (calls & self.labels[:, None])) / (called + actual)).mean(1))

    def balanced_accuracy(self, predicted: ArrayLike) -> Estimate:
        return self.auroc(predicted)  # of scores that are 0 or 1, this is (TPR + TNR) / 2

    def _aurocs(self, scores: ArrayLike) -> Floats:
        def of(run: Floats) -> Floats:
            positive, negative = self._by_score(run)
            above = positive.cumsum(1) - positive / 2
            return (negative * above).sum(1) / (positive.sum(1) * negative.sum(1))

        return np.mean([of(run) for run in _runs(scores)], axis=0)

    def _by_score(self, scores: Floats) -> tuple[Floats, Floats]:
        """The weight of each class at each distinct score, from the highest."""
        order = np.argsort(-scores, kind="stable")
        starts = np.flatnonzero(np.r_[True, scores[order][1:] != scores[order][:-1]])
        weights, labels = self._weights[:, order], self.labels[order]
        positive, negative = (np.add.reduceat(weights * side, starts, 1, np.float64) for side in (labels, ~labels))
        return positive, negative


def _runs(scores: ArrayLike) -> Floats:
    runs = np.atleast_2d(np.asarray(scores, dtype=np.float64))
    if np.isnan(runs).any():
        raise InterpError("Some scores are NaN, and cannot be ranked. Did half precision overflow?")
    return runs


def _estimate(figures: Floats) -> Estimate:
    if len(figures) < 2:
        return Estimate(float(figures[0]), None, None)
    interval = percentile_interval(figures[1:])
    return Estimate(float(figures[0]), float(interval.low), float(interval.high))
