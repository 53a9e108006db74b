import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import interp
from interp.analyzers.probes.probe.polynomials import ProbeSearch
from tests.analyzers.probes.cases import chat_model, planted

TRAINING, VALIDATION, TEST = np.arange(300), np.arange(300, 400), np.arange(400, 600)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def scores(family, states, labels):
    return family.best(states, labels, TRAINING, VALIDATION, [0.01])(states[TEST])


def test_scores_survive_an_affine_map_of_condition_number_100_only_after_whitening():
    states = normal(600, 6)
    labels = states[:, 0] + states[:, 1] * states[:, 2] + normal(600, seed=1) > 0
    left, right = (torch.linalg.qr(normal(6, 6, seed=seed)).Q for seed in (2, 3))
    moved = states @ (left * torch.logspace(0, 2, 6, dtype=torch.float64)) @ right + 5 * normal(6, seed=4)

    def gap(family):
        return (scores(family, states, labels) - scores(family, moved, labels)).abs().max()

    assert gap(ProbeSearch(whiten=True)) < 1e-5
    assert gap(ProbeSearch(whiten=True, degree=2, rank=None)) < 1e-5
    assert gap(ProbeSearch(whiten=True, degree=2, rank=2)) < 1e-2  # not convex, so only as near as its stopping rule
    assert gap(ProbeSearch(whiten=False)) > 0.1


def test_degree_2_solves_xor_in_any_rotation_where_a_diagonal_quadratic_fails():
    plain = normal(600, 4)
    labels = plain[:, 0] ** 2 > plain[:, 1] ** 2
    rotated = plain.clone()  # by 45 degrees, after which the label is the sign of a product
    rotated[:, 0], rotated[:, 1] = (plain[:, 0] + plain[:, 1]) / 2**0.5, (plain[:, 0] - plain[:, 1]) / 2**0.5

    def diagonal(states):
        features = torch.cat([states, states**2], 1)
        return LogisticRegression().fit(features[TRAINING], labels[TRAINING]).decision_function(features[TEST])

    assert roc_auc_score(labels[TEST], diagonal(plain)) > 0.95
    assert roc_auc_score(labels[TEST], diagonal(rotated)) < 0.65
    assert roc_auc_score(labels[TEST], scores(ProbeSearch(whiten=True), rotated, labels)) < 0.65
    for states in (plain, rotated):
        for rank in (None, 2):
            assert roc_auc_score(labels[TEST], scores(ProbeSearch(True, 2, rank), states, labels)) > 0.95


def test_a_traced_probe_of_degree_2_ends_at_the_score_it_was_tested_with():
    rows, settings = planted(), {"kind": "stable", "layers": 1, "permutations": 1, "penalty": 0.1}
    probe = interp.fit(chat_model(), rows, "probe", degree=2, rank=2, pool="mean", **settings)
    traced = interp.trace(chat_model(), [rows[index]["text"] for index in probe["test.rows"]], probe)["trajectories"]
    assert [one[-1] for one in traced] == pytest.approx(probe["test.scores"].sigmoid().tolist(), abs=1e-3)
    with pytest.warns(interp.InterpWarning, match="not exactly coordinate-stable"):
        interp.fit(chat_model(), rows[:40], "probe", **settings)
