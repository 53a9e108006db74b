import numpy as np
import pytest
from scipy.optimize import minimize

from interp.stats.logistic import Logistic


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sparse", [False, True])
def test_every_version_minimises_the_same_loss_without_a_warning(sparse):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 2))
    signs = np.sign(x @ [2, -1] + 1 + rng.normal(size=80))

    def loss(w):
        penalty = np.abs(w).sum() if sparse else w[:2] @ w[:2] / 2
        return 0.3 * np.logaddexp(0, -signs * (x @ w[:2] + w[2])).sum() + penalty

    expected = minimize(loss, np.ones(3), method="Nelder-Mead", tol=1e-9).x
    options = {"l1_ratio": 1, "solver": "liblinear", "random_state": 0} if sparse else {}
    fitted = Logistic(C=0.3, tol=1e-8, **options).fit(x, signs)
    assert [*fitted.coef_[0], *fitted.intercept_] == pytest.approx(expected, abs=1e-4)
