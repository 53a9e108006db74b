"""How well scores tell two classes apart, with intervals from resampling whole groups."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from interp.errors import InterpError
from interp.stats.bootstrap import Floats
from interp.stats.donors import class_codes
from interp.stats.estimates import Estimate, across_draws, estimate_from

DRAWS = 1000


class Ranking:
    """`Ranking(labels, groups).auroc(scores)`. Every figure uses the same resamples, so differences are paired.

    Scores are `[example]`, or `[run, example]` for the mean figure of several random runs, whose interval then holds
    the variation between them too. Both classes must be present; a resample that lacks one is left out.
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
        return _estimate(self._aurocs(scores), scores)

    def gain(self, scores: ArrayLike, baseline: ArrayLike) -> Estimate:
        """The AUROC of `scores` minus that of `baseline`."""
        ours, theirs = self._aurocs(scores), self._aurocs(baseline)
        gain = _estimate((ours.mean(0) - theirs.mean(0))[None], [])
        for given, figures in ((scores, ours), (baseline, theirs)):
            gain = across_draws(gain, figures[:, 0], (-1, 1)) if np.ndim(given) > 1 else gain
        return gain

    def average_precision(self, scores: ArrayLike) -> Estimate:
        def of(run: Floats) -> Floats:
            positive, negative = self._by_score(run)
            called = (positive + negative).cumsum(1)
            return (positive * positive.cumsum(1) / np.maximum(called, 1)).sum(1) / positive.sum(1)

        return _estimate(np.array([of(run) for run in _runs(scores)]), scores)

    def f1(self, predicted: ArrayLike) -> Estimate:
        calls = np.atleast_2d(np.asarray(predicted, dtype=bool)).T
        called, actual = self._weights @ calls, self._weights @ self.labels[:, None]
        return _estimate((2 * (self._weights @ (calls & self.labels[:, None])) / (called + actual)).T, predicted)

    def balanced_accuracy(self, predicted: ArrayLike) -> Estimate:
        return self.auroc(predicted)  # of scores that are 0 or 1, this is (TPR + TNR) / 2

    def _aurocs(self, scores: ArrayLike) -> Floats:
        def of(run: Floats) -> Floats:
            positive, negative = self._by_score(run)
            above = positive.cumsum(1) - positive / 2
            return (negative * above).sum(1) / (positive.sum(1) * negative.sum(1))

        return np.array([of(run) for run in _runs(scores)])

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


def _estimate(figures: Floats, given: ArrayLike) -> Estimate:
    """From `[run, 1 + resample]`, the figures of the scores that were `given`."""
    mean = figures.mean(0)
    estimate = estimate_from(mean[0], mean[1:])
    return across_draws(estimate, figures[:, 0], (0, 1)) if np.ndim(given) > 1 else estimate
