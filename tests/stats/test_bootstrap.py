import numpy as np
import pytest
from scipy.stats import bootstrap

from interp.stats import mean_interval, percentile_interval, resampled_ratio


def test_the_interval_agrees_with_scipy():
    samples = np.random.default_rng(0).exponential(size=(60, 3))
    expected = bootstrap((samples,), np.mean, method="percentile", rng=1).confidence_interval
    interval = mean_interval(samples)
    assert interval.low == pytest.approx(expected.low, abs=0.03)
    assert interval.high == pytest.approx(expected.high, abs=0.03)


def test_one_sample_has_no_interval():
    assert mean_interval([[1.0, 2.0]]) is None


def test_a_resampled_ratio_agrees_with_scipy_and_needs_a_denominator_clear_of_zero():
    random = np.random.default_rng(0)
    above, below = random.normal(1, 1, (200, 3)), random.normal(2, 1, 200)
    ours = percentile_interval(resampled_ratio([above], [below]))
    theirs = bootstrap(
        (above[:, 2], below),
        lambda a, b: a.mean() / b.mean(),
        paired=True,
        n_resamples=2000,
        method="percentile",
        rng=1,
    )
    assert (ours.low[2], ours.high[2]) == pytest.approx(tuple(theirs.confidence_interval), abs=0.01)
    assert resampled_ratio([above], [below - below.mean()]) is resampled_ratio([above[:1]], [below[:1]]) is None
