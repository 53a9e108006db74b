import numpy as np
import pytest
from sklearn import metrics

import interp
from interp.stats.ranking import Ranking


def sample(count=300, seed=0):
    random = np.random.default_rng(seed)
    labels = random.random(count) < 0.3
    return labels, (labels + random.normal(size=count)).round(1)  # rounded, so that there are ties


def test_each_figure_is_scikit_learns():
    labels, scores = sample()
    ranking, called = Ranking(labels), scores > 0.5
    assert ranking.auroc(scores).value == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert ranking.average_precision(scores).value == pytest.approx(metrics.average_precision_score(labels, scores))
    assert ranking.f1(called).value == pytest.approx(metrics.f1_score(labels, called))
    assert ranking.balanced_accuracy(called).value == pytest.approx(metrics.balanced_accuracy_score(labels, called))
    assert ranking.auroc([scores, -scores]).value == pytest.approx(0.5)


def test_the_interval_is_as_wide_as_hanley_and_mcneil_say():
    labels, scores = sample(1000)
    found, m, n = Ranking(labels).auroc(scores), labels.sum(), (~labels).sum()
    a = found.value
    variance = (a * (1 - a) + (m - 1) * (a / (2 - a) - a**2) + (n - 1) * (2 * a**2 / (1 + a) - a**2)) / (m * n)
    assert found.high - found.low == pytest.approx(2 * 1.96 * variance**0.5, rel=0.15)


def test_copies_within_a_group_do_not_narrow_the_interval():
    labels, scores = sample()
    copied = Ranking(labels.repeat(9), np.arange(len(labels)).repeat(9).tolist()).auroc(scores.repeat(9))
    assert vars(copied) == pytest.approx(vars(Ranking(labels).auroc(scores)))


def test_a_gain_is_paired():
    labels, scores = sample()
    ranking = Ranking(labels)
    assert vars(ranking.gain(scores, 3 * scores + 1)) == {"value": 0, "low": 0, "high": 0}
    gain, alone = ranking.gain(scores + 0.2 * labels, scores), ranking.auroc(scores)
    assert 0 < gain.low < gain.high < alone.high - alone.low


def test_one_group_has_no_interval_and_nan_has_no_rank():
    assert Ranking([0, 1], ["a", "a"]).auroc([0, 1]).low is None
    with pytest.raises(interp.InterpError, match="NaN"):
        Ranking([0, 1]).auroc([0, np.nan])


def test_the_interval_of_permuted_refits_covers_chance_as_often_as_it_says():
    """A refit on permuted labels reads the real signal with a random weight, however many examples score it."""
    labels, signal = sample(1000)
    ranking, random = Ranking(labels, draws=100), np.random.default_rng(1)
    runs = [0.5 * random.normal(size=(3, 1)) * signal + random.normal(size=(3, 1000)) for _ in range(100)]
    assert 0.9 <= np.mean([one.low <= 0.5 <= one.high for one in map(ranking.auroc, runs)]) < 1
    gains, true = [ranking.gain(signal, one) for one in runs], ranking.auroc(signal).value - 0.5
    assert np.mean([gain.low <= true <= gain.high for gain in gains]) >= 0.9
    assert ranking.auroc(runs[0][:1]).low is ranking.gain(signal, runs[0][:1]).low is None
