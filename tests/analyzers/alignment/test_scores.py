from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

import interp
from interp.analyzers.alignment.cosines import CosineScorer, ShuffledRange, estimates
from interp.analyzers.alignment.whitening import Whitening
from tests.analyzers.alignment.cases import align, cosines, halves, views, whitened


def by_hand(x, y, fit, test, rank):
    a, b = whitened(x, fit, rank), whitened(y, fit, rank)
    return (a @ orthogonal_procrustes(a[fit], b[fit])[0])[test], b[test]


def three(a, b):
    i, j = np.triu_indices(len(a), 1)
    found = cosines(a[i] - a[j], b[i] - b[j]), cosines(a, b), cosines((a - b)[i], (a - b)[j])
    return dict(zip(("displacement", "pointwise", "offset"), map(np.mean, found), strict=True))


@pytest.mark.parametrize("widths", [(20, 30), (20, 300)])
def test_the_cosines_equal_scikit_learn_and_scipy_over_all_pairs(widths):
    x, y, _ = views(200, widths=widths)
    labels, split = np.arange(200) // 2 % 7, halves(200)
    fitted = align({"x": x, "split": split, "label": labels}, y, rank=6)
    a, b = by_hand(x, y, split == "train", split == "test", 6)
    for kind, expected in three(a, b).items():
        assert fitted.metrics[kind] == pytest.approx(expected, abs=1e-9)
    means = [np.stack([z[labels[split == "test"] == label].mean(0) for label in range(7)]) for z in (a, b)]
    for kind, expected in three(*means).items():
        assert fitted["class_scores"]["fitted"][kind]["value"] == pytest.approx(expected, abs=1e-9)


def test_an_exact_rotation_scores_one_at_any_scale_and_shuffled_pairs_zero():
    x = views(900, shared=20)[0]
    fitted = align(x, 1e-5 * (x @ ortho_group.rvs(20, random_state=0) - 4))
    assert fitted["rank"] == 20
    for key in ("displacement", "pointwise", "exact_rotation"):
        assert fitted[key] == pytest.approx(1, abs=1e-9)
    assert fitted["offset"] == 0
    assert abs(fitted["shuffled"]) < 0.03


def test_unrelated_features_score_zero_on_held_out_items_and_are_warned_of():
    random = np.random.default_rng(0)
    with pytest.warns(interp.InterpWarning, match="shuffled pairs score as high"):
        fitted = align(*random.normal(size=(2, 300, 60)), rank=60)  # on the fit rows this would score about 0.5
    assert abs(fitted["displacement"]) < 0.03


def test_intervals_follow_the_spread_between_independent_samples_of_items():
    random, found = np.random.default_rng(0), []
    for seed in range(60):
        a = torch.tensor(random.normal(size=(80, 4)))
        samples = CosineScorer.of(np.arange(80), seed).displacement(a, a + torch.tensor(random.normal(size=(80, 4))))
        found.append(estimates({0: samples}, seed)[0])
    width = np.mean([one.high - one.low for one in found])
    assert width == pytest.approx(2 * 1.96 * np.std([one.value for one in found]), rel=0.3)


def test_pairs_are_distinct_and_never_within_a_group():
    scorer = CosineScorer.of(np.arange(5000) // 10, 0)
    assert len(set(zip(scorer.first, scorer.second, strict=True))) == len(scorer.first) > 9900
    assert (scorer.first // 10 > scorer.second // 10).all()


def test_the_rank_is_capped_where_only_rounding_is_left():
    x = torch.nn.functional.layer_norm(torch.randn(500, 16, generator=torch.Generator().manual_seed(0)), [16]) + 20
    assert Whitening.of(x, 16).rank == 15


def test_each_cell_of_the_heat_map_is_that_pair_fitted_alone():
    *layers, _ = views(300, widths=(10, 12, 14, 16, 18))
    ours, theirs = dict(zip("ab", layers, strict=False)), dict(zip("cde", layers[2:], strict=True))
    fitted = align(ours, theirs, rank=5, permutations=19)
    alone = [[align(x, y, rank=5)["displacement"] for y in theirs.values()] for x in ours.values()]
    np.testing.assert_allclose(fitted["layers"]["displacement"], alone, atol=1e-9)
    assert fitted["displacement"] == pytest.approx(alone[-1][-1])
    assert fitted["similarity"]["cka"]["site"]["score"] == fitted["similarity"]["cka"]["grid"][-1][-1]


def test_concepts_are_matched_by_label_and_each_pair_is_held_out_in_turn():
    x, y, _ = views(9, shared=3, noise=0.1)
    names = np.array(list("ihgfedcba"))
    ours = {"x": np.concatenate([x - 1, x + 1]), "label": np.tile(names, 2)}
    fitted = align(ours, {"y": y[::-1], "label": names[::-1]}, level="concept", rank=3, permutations=39)
    folds = [three(*by_hand(x, y, np.delete(np.arange(9), held), list(held), 3)) for held in combinations(range(9), 2)]
    for kind in ("displacement", "pointwise"):
        assert fitted[kind] == pytest.approx(np.mean([fold[kind] for fold in folds]), abs=1e-6)
    assert fitted["scores"]["p"] == 1 / 40


def test_many_concepts_are_cross_validated_in_fifths():
    x, y, _ = views(60, shared=4, noise=0.2)
    labels = np.arange(60)
    fitted = align({"x": x, "label": labels}, {"y": y, "label": labels}, level="concept", permutations=19)
    assert (fitted["sizes"], fitted["folds"], fitted["paired_by"]) == ({"train": 48, "test": 12}, 10, "label")
    assert fitted["displacement"] > 0.85 > 0.1 > abs(fitted["shuffled"])


def test_raw_features_come_with_the_shuffled_pointwise_score_that_their_mean_gives():
    x, y, _ = views(400, widths=(10, 10))
    with pytest.warns(interp.InterpWarning, match="through the mean alone"):
        fitted = align({"x": x + 30, "split": halves(400)}, y + 30, whiten=False)
    rotation = orthogonal_procrustes(x[::2] + 30, y[::2] + 30)[0]
    assert fitted["pointwise"] == pytest.approx(cosines((x[1::2] + 30) @ rotation, y[1::2] + 30).mean())
    assert fitted["scores"]["shuffled"]["pointwise"]["value"] > 0.9


def test_no_tensor_grows_with_the_square_of_the_items():
    from torch.overrides import TorchFunctionMode

    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            Largest.size = max(Largest.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, y, _ = views(4_000)
    with Largest():
        align(x, y, held_out=500, permutations=19)
    assert 4_000 * 30 <= Largest.size <= 1024**2


def test_shuffled_pairs_have_a_range_that_cannot_be_taken_for_an_interval():
    assert vars(ShuffledRange.of([0.1, -0.3, 0.5])) == pytest.approx({"value": 0.1, "min": -0.3, "max": 0.5})
    fitted = align(*views(90)[:2])
    found = fitted["scores"]["shuffled"]["displacement"]
    assert list(found) == ["value", "min", "max"]
    assert f"{found['max']:.3f})" in fitted.to_html()
    assert "Fitted on 60 items and scored on 30 others" in fitted.to_html()
