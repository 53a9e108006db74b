import numpy as np
import pytest
import scipy.stats

from interp.stats.estimates import Estimate, estimate_mean, estimate_ratio


def test_a_ratio_of_means_has_scipys_paired_interval():
    below = np.random.default_rng(0).normal(3, 1, 200)
    above = below / 2 + np.random.default_rng(1).normal(0, 0.3, 200)
    theirs = scipy.stats.bootstrap(
        (above, below), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, method="percentile", rng=0
    ).confidence_interval
    ours = estimate_ratio([above], [below])
    assert ours.value == pytest.approx(above.sum() / below.sum())
    assert (ours.low, ours.high) == pytest.approx(theirs, abs=2e-3)


def test_there_is_no_interval_from_one_example_or_a_denominator_that_could_be_zero():
    assert estimate_mean([4.0]) == Estimate(4.0, None, None)
    assert estimate_ratio([[1, 1, 1, 1]], [[3, -2, 2, -1]]) == Estimate(2.0, None, None)


def test_weights_count():
    assert estimate_mean([1, 1, 1, 5], weights=[1, 1, 1, 3]).value == 3
