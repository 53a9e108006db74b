"""The expected values are worked out by hand, and by plain loops that share nothing with the source."""

import math
import statistics as st
from fractions import Fraction
from itertools import groupby, pairwise, product
from random import Random

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import interp
from interp.analyzers.probes import TrajectoryFeatures


def features(q, c, **options):
    transformer = TrajectoryFeatures(**options)
    return dict(zip(transformer.get_feature_names_out(), transformer.transform([(q, c)])[0], strict=True))


def test_all_56_on_a_trajectory_worked_out_by_hand():
    by_hand = {
        # q = .2 .4 .6; c = .1 .5 .95 .75 .15 .85, whose steps are .4 .45 -.2 -.6 .7 and second steps .05 -.65 -.4 1.3
        **{"prompt_mean": 0.4, "prompt_max": 0.6, "prompt_last": 0.6, "mean": 0.55, "max": 0.95, "last": 0.85},
        **{"variance": 2.47 / 6 - 0.55**2, "median": 0.625, "interquartile_range": 0.825 - 0.2375},
        **{"root_mean_square": math.sqrt(2.47 / 6), "last_over_max": 0.85 / 0.95, "prompt_slope": 0.2},
        "slope": (2.5 * 0.75 - 1.5 * 0.35 - 0.5 * 0.2) / 17.5,
        "running_mean_slope": (2.5 * (0.55 - 0.1) + 1.5 * (0.49 - 0.3) + 0.5 * (0.575 - 1.55 / 3)) / 17.5,
        **{"prompt_late_slope": 0.2, "share_high": 2 / 6, "share_low": 2 / 6, "share_middle": 2 / 6},
        "curvature": (5 * 0.95 - 0.65 - 4 * 1.7) / 56,  # the orthogonal polynomial 5 -1 -4 -4 -1 5
        "smoothed_slope": (1.5 * (1.75 - 1.55) + 0.5 * (1.85 - 2.2)) / 3 / 5,
        **{"drawdown": 0.8, "recovery": 0.7 / 0.8, "step_variance": 1.2525 / 5 - 0.15**2},
        **{"acceleration_mean": 0.075, "acceleration_variance": 2.275 / 4 - 0.075**2, "early_surge": 0},
        **{"fall_from_max": 0.1, "final_largest_step": 0.7, "final_smallest_step": -0.6},
        "final_smoothed_step": (1.75 - 1.55) / 3 / 3,
        **{"prompt_third_1": 0.2, "prompt_third_2": 0.4, "prompt_third_3": 0.6},
        **{"third_1": 0.3, "third_2": 0.85, "third_3": 0.5, "second_minus_first_third": 0.55},
        **{"third_minus_second_third": -0.35, "last_third_slope": 0.7, "jump": -0.5},
        **{"boundary_largest_step": -0.5, "boundary_smallest_step": -0.5, "boundary_largest_change": 0.5},
        **{"slope_change": 1.25 / 17.5 - 0.2, "peaks": 1, "peak_rate": 1 / 6},
        **{"longest_run_above_0.7": 2, "longest_run_above_0.9": 1, "first_above_0.8": 2 / 6, "share_above_0.7": 0.5},
        "autocorrelation": (1.4775 - 2.45 * 3.2 / 5) / math.sqrt((1.7475 - 2.45**2 / 5) * (2.46 - 3.2**2 / 5)),
        **{"mean_crossing_rate": 3 / 6, "argmax_position": 2 / 6, "length_ratio": 2},
        **{"mean_ratio": 0.55 / 0.4, "max_ratio": 0.95 / 0.6},
    }
    found = features([0.2, 0.4, 0.6], [0.1, 0.5, 0.95, 0.75, 0.15, 0.85])
    assert list(found) == list(by_hand)
    assert len(found) == 56
    assert found == pytest.approx(by_hand, abs=1e-8)


def or_zero(function, x, least=1):
    return function(x) if len(x) >= least else 0


def slope(x):
    return st.linear_regression(range(len(x)), x).slope if len(x) > 1 else 0


def steps(x):
    return [b - a for a, b in pairwise(x)]


def ma3(x):
    return [st.fmean(x[i : i + 3]) for i in range(len(x) - 2)]


def in_three(x):
    first, second = math.ceil(len(x) / 3), math.ceil((len(x) - math.ceil(len(x) / 3)) / 2)
    return x[:first], x[first : first + second], x[first + second :]


def leading_coefficient(c):
    centred = [(t - (len(c) - 1) / 2) ** 2 - (len(c) ** 2 - 1) / 12 for t in range(len(c))]
    return sum(p * y for p, y in zip(centred, c, strict=True)) / sum(p * p for p in centred)


def prominent_peaks(c):
    c, count = [value for value, _ in groupby(c)], 0
    for i in range(1, len(c) - 1):
        bases = []
        for side in (c[:i][::-1], c[i + 1 :]):
            higher = next((j for j, value in enumerate(side) if value > c[i]), len(side))
            bases.append(min(side[:higher], default=c[i]))
        count += c[i] - max(bases) >= 0.05
    return count


def by_loops(q, c):
    m, n = len(q), len(c)
    mean, top, last = (lambda x: or_zero(st.fmean, x)), (lambda x: max(x, default=0)), (lambda x: x[-1] if x else 0)
    quartiles = st.quantiles(c, n=4, method="inclusive") if n > 1 else [0, 0, 0]
    falls = [max(c[: t + 1]) - c[t] for t in range(n)]
    trough = falls.index(max(falls)) if n else 0
    q3, c3 = ([mean(part) if len(x) >= 3 else 0 for part in in_three(x)] for x in (q, c))
    edge = steps(q[m - max(1, math.floor(0.01 * m)) :] + c[: max(1, math.floor(0.01 * n))]) if m and n else []
    decimals = [Fraction(str(value)) for value in c]
    exact_mean = sum(decimals) / max(n, 1)
    sides = [value > exact_mean for value in decimals if value != exact_mean]
    runs = [max((len(list(run)) for on, run in groupby(v > bar for v in c) if on), default=0) for bar in (0.7, 0.9)]
    return [
        *(figure(x) for x in (q, c) for figure in (mean, top, last)),
        *(or_zero(st.pvariance, c), or_zero(st.median, c), quartiles[2] - quartiles[0]),
        *(math.sqrt(mean([v * v for v in c])), last(c) / (top(c) + 1e-9), slope(q), slope(c)),
        *(slope([mean(c[: t + 1]) for t in range(n)]), slope(q[-max(5, math.floor(0.2 * m)) :])),
        *(mean([v > 0.8 for v in c]), mean([v < 0.2 for v in c]), mean([0.2 <= v <= 0.8 for v in c])),
        *(or_zero(leading_coefficient, c, 3), slope(ma3(c) if n >= 5 else c), top(falls)),
        (max(c[trough:]) - c[trough]) / max(falls) if top(falls) else min(n, 1),
        *(or_zero(st.pvariance, steps(c)), mean(steps(steps(c))), or_zero(st.pvariance, steps(steps(c)))),
        *(top(steps(c[: math.floor(0.05 * n)])), top(c) - last(c), top(steps(c[-11:]))),
        *(min(steps(c[-11:]), default=0), mean(steps(ma3(c[-11:]))), *q3, *c3, c3[1] - c3[0], c3[2] - c3[1]),
        *(slope(in_three(c)[2]), c[0] - q[-1] if m and n else 0, top(edge), min(edge, default=0)),
        *(top([abs(step) for step in edge]), slope(c) - slope(q), prominent_peaks(c), prominent_peaks(c) / max(n, 1)),
        *(*runs, next((t / n for t in range(n) if c[t] > 0.8), -1), mean([v > 0.7 for v in c])),
        st.correlation(c[:-1], c[1:]) if len(set(c[1:])) > 1 and len(set(c[:-1])) > 1 else 0,
        *(sum(a != b for a, b in pairwise(sides)) / max(n, 1), c.index(max(c)) / n if n else 0, n / max(1, m)),
        *(figure(c) / figure(q) if figure(q) > 1e-9 else 0 for figure in (mean, top)),
    ]


@pytest.mark.parametrize("kind", ["noise", "plateaus", "flat", "zero"])
def test_each_feature_matches_plain_loops_at_every_length_that_changes_a_rule(kind):
    random = Random(kind)
    draw = {
        "noise": random.random,
        "plateaus": lambda: random.choice([0.125, 0.2, 0.7, 0.8, 0.9, 0.9375, 0.9375]),
        "flat": lambda: 0.95,
        "zero": lambda: 0.0,
    }[kind]
    for m, n in product((0, 1, 2, 3, 7, 31, 230), (0, 1, 2, 3, 4, 5, 11, 13, 39, 40, 61, 310)):
        q, c = [draw() for _ in range(m)], [draw() for _ in range(n)]
        found = features(q, c)
        assert found == pytest.approx(dict(zip(found, by_loops(q, c), strict=True)), abs=1e-8), (m, n)


def test_it_is_a_scikit_learn_step_with_named_groups():
    sizes = {"level": 18, "shape": 12, "thirds": 9, "boundary": 5, "signal": 8, "landmarks": 4}
    assert {name: len(features([], [], features=[name])) for name in sizes} == sizes
    pairs = [([0.5], np.linspace(*ends, n)) for n in range(5, 25) for ends in ((0.1, 0.9), (0.9, 0.1))]
    pipeline = clone(make_pipeline(TrajectoryFeatures(["thirds"]), LogisticRegression()))
    assert pipeline.fit(pairs[:30], [0, 1] * 15).predict(pairs[30:]).tolist() == [0, 1] * 5
    assert TrajectoryFeatures().set_output(transform="pandas").transform(pairs)["last"][0] == 0.9


def test_resampling_hides_the_length():
    short, long = (features([0.5], np.linspace(0.1, 0.95, n), resample=100) for n in (7, 300))
    assert short == pytest.approx(long, abs=1e-9)


@pytest.mark.parametrize("pair", [[0.1, 0.2], ([0.1], [float("nan")]), ([0.1], [3.0]), ([0.1],), "ab"])
def test_what_is_not_a_pair_of_probabilities_is_refused(pair):
    with pytest.raises(interp.InterpError, match="Trajectory 0 is not a pair"):
        TrajectoryFeatures().transform([pair])
