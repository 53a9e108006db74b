import numpy as np
import pytest
from scipy.stats import bootstrap

from interp.stats import mean_interval


def test_the_interval_agrees_with_scipy():
    samples = np.random.default_rng(0).exponential(size=(60, 3))
    expected = bootstrap((samples,), np.mean, method="percentile", rng=1).confidence_interval
    interval = mean_interval(samples)
    assert interval.low == pytest.approx(expected.low, abs=0.03)
    assert interval.high == pytest.approx(expected.high, abs=0.03)


def test_one_sample_has_no_interval():
    assert mean_interval([[1.0, 2.0]]) is None
