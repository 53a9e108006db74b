"""scikit-learn's logistic regression, called alike in every supported version. Slow to import."""

import warnings
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from interp.stats.bootstrap import Floats


class Logistic(LogisticRegression):
    """1.10 deprecates `C` and liblinear, for an `alpha` and solvers that Python 3.11's last version lacks.

    Those solvers leave the intercept unpenalised, so with them a probe would depend on the version.
    """

    def fit(self, *data: Any, **options: Any) -> Self:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "('C'|The solver 'liblinear') was deprecated", FutureWarning)
            return super().fit(*data, **options)


class EarlyStoppedLogistic(Logistic):
    """For a fit whose `max_iter` regularises it, so that not converging deserves no warning."""

    def fit(self, *data: Any, **options: Any) -> Self:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return super().fit(*data, **options)


def standardised(classifier: Any) -> Pipeline:
    """The classifier behind a scaler that gives each feature mean 0 and variance 1."""
    return Pipeline([("scale", StandardScaler()), ("fit", classifier)])


def raw_weights(fitted: Pipeline) -> tuple[Floats, Floats]:
    """The weights `[feature]` and the bias `[1]` of a `standardised` linear classifier, for unscaled features."""
    scaler, linear = fitted
    weight = linear.coef_[0] / scaler.scale_
    return weight, linear.intercept_ - scaler.mean_ @ weight
