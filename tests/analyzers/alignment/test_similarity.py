import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from interp.analyzers.alignment.similarity import MEASURES, Kernels, Similarity, calibrated, prepared
from tests.analyzers.alignment.cases import views


def knn(x, y, k):
    near = [NearestNeighbors(n_neighbors=k, metric="cosine").fit(z).kneighbors()[1] for z in (x, y)]
    return np.mean([len(set(a) & set(b)) / k for a, b in zip(*near, strict=True)])


def cka(x, y):
    x, y = x - x.mean(0), y - y.mean(0)
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def unbiased_cka(x, y):
    def hsic(a, b):
        n, (k, m) = len(a), (z @ z.T * (1 - np.eye(len(z))) for z in (a, b))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def test_permuting_the_cached_kernels_equals_recomputing_from_permuted_features():
    layers = [prepared(torch.tensor(x)) for x in views(150, widths=(5, 9, 12, 200, 7))[:-1]]
    ours, theirs, generator = layers[:2], layers[2:], torch.Generator().manual_seed(0)
    similarity = Similarity(Kernels.of(ours, 10, generator), Kernels.of(theirs, 10, generator))
    for order in (torch.arange(150), torch.randperm(150, generator=generator)):
        for name, measure in zip(MEASURES, (lambda x, y: knn(x, y, 10), cka, unbiased_cka), strict=True):
            expected = [[measure(x.numpy(), y[order].numpy()) for y in theirs] for x in ours]
            np.testing.assert_allclose(similarity(order)[name], expected, atol=1e-10)


def test_preparation_clips_at_the_quantile_and_spares_sparse_features():
    x = torch.arange(1.0, 22).view(1, 21) * torch.tensor([1.0, -1] * 10 + [1])
    clipped = x.double().clamp(-20, 20)
    torch.testing.assert_close(prepared(x), clipped / clipped.norm())
    torch.testing.assert_close(prepared(3 * torch.eye(40)), torch.eye(40).double())


def test_calibration_removes_what_width_and_a_search_over_layers_add():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = ([torch.randn(40, 400, generator=generator) for _ in range(5)] for _ in range(2))
    found = calibrated(ours, theirs, (0, 0), 99, 0)
    assert found.cka.best.score > 0.8
    for name in MEASURES:
        assert getattr(found, name).best.calibrated == 0
        assert getattr(found, name).best.threshold > getattr(found, name).site.threshold
    related = calibrated(ours, [*theirs, ours[3]], (0, 0), 99, 0).mutual_knn
    assert (related.best.calibrated, related.best.p) == (1, 0.01)


def test_ties_between_neighbours_do_not_make_unrelated_models_agree():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = ([torch.eye(2)[torch.randint(2, (200,), generator=generator)]] for _ in range(2))
    assert calibrated(ours, theirs, (0, 0), 19, 0).mutual_knn.site.score == pytest.approx(10 / 199, abs=0.02)
