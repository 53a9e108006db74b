import numpy as np
import pytest

from interp import InterpError
from interp.stats import calibrate, p_of_largest


def test_calibration_of_a_worked_example():
    nulls = np.arange(199) / 1000  # with the score there are 200, and the 190th from the bottom is 0.189
    found = calibrate(0.6, nulls[::-1])
    assert (found.threshold, found.p) == (0.189, 1 / 200)
    assert found.calibrated == pytest.approx(0.411 / 0.811)


def test_a_score_among_its_nulls_is_calibrated_to_zero_and_ties_count_against_it():
    found = calibrate(0.5, [0.5] * 9 + [0.1] * 10)
    assert (found.calibrated, found.p) == (0, 0.5)
    assert calibrate(1.0, [1.0] * 19).calibrated == 0


def test_one_null_score_in_twenty_is_called_significant():
    draws = np.random.default_rng(0).random((2000, 40))
    assert np.mean([calibrate(row[0], row[1:]).calibrated > 0 for row in draws]) == pytest.approx(0.05, abs=0.015)


def test_nan_is_not_significant():
    with pytest.raises(InterpError, match="NaN"):
        calibrate(float("nan"), [0.1] * 19)


def test_the_largest_of_many_scores_stands_out_by_chance_one_time_in_twenty():
    draws = np.random.default_rng(0).normal(size=(600, 100, 30)) * np.logspace(-2, 2, 30)
    assert np.mean([p_of_largest(one[0], one[1:]) <= 0.05 for one in draws]) == pytest.approx(0.05, abs=0.025)
    assert p_of_largest([0.1, *draws[0, 0, 1:]], draws[0, 1:]) == 0.01
