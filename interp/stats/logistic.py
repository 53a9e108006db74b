"""scikit-learn's logistic regression, called alike in every supported version. Slow to import."""

import warnings
from typing import Any, Self

from sklearn.linear_model import LogisticRegression


class Logistic(LogisticRegression):
    """1.10 deprecates `C` and liblinear, for an `alpha` and solvers that Python 3.11's last version lacks.

    Those solvers leave the intercept unpenalised, so with them a probe would depend on the version.
    """

    def fit(self, *data: Any, **options: Any) -> Self:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "('C'|The solver 'liblinear') was deprecated", FutureWarning)
            return super().fit(*data, **options)
