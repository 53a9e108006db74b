"""Linear probes for the answer, scored on facts that they were not fitted to."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from interp.stats import Estimate, estimate_mean

_HELD_OUT = 0.25
_ITERATIONS = 100
"""An early stop that also regularises: a late residual separates the classes, and its loss falls for ever."""


@dataclass(frozen=True)
class Probed:
    """A linear probe's held-out results and weights, beside those on shuffled answers."""

    correct: NDArray[np.float64]
    """1 or 0 for each held-out fact."""
    weights: NDArray[np.float64]
    """They make every answer count equally."""
    shuffled: NDArray[np.float64]
    """`correct`, with the held-out labels shuffled."""

    def balanced(self, samples: NDArray[np.float64], seed: int) -> Estimate:
        return estimate_mean(samples, self.weights, seed)


def probe(features: NDArray[np.float32], answers: NDArray[np.int64], seed: int) -> Probed:
    """Class-balanced logistic regression, one row for each fact. A seed fixes the split, so sites are paired."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from interp.stats.logistic import Logistic

    random = np.random.default_rng(seed)
    held, fitted = np.split(random.permutation(len(answers)), [max(int(_HELD_OUT * len(answers)), 1)])
    classifier = make_pipeline(StandardScaler(), Logistic(class_weight="balanced", max_iter=_ITERATIONS))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        predicted = classifier.fit(features[fitted], answers[fitted]).predict(features[held])
    truth = answers[held]
    return Probed(
        (predicted == truth).astype(float),
        1 / np.bincount(truth)[truth],
        (random.permutation(predicted) == truth).astype(float),
    )
