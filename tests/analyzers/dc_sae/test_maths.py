import math
from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from interp.analyzers.dc_sae.catalogue import Catalogue, Rendition, RenditionWindow
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.losses import contrast_weight, identity_loss, variation_loss
from interp.analyzers.dc_sae.sampling import BatchSampler, ContrastiveBatch
from interp.analyzers.dc_sae.scores import CodeScorer, estimate
from interp.analyzers.dc_sae.settings import DictionarySettings
from interp.analyzers.dc_sae.training import DictionaryTrainer
from interp.engine import Budget
from tests.models import assert_near, random_vector

CPU = torch.device("cpu")
WORK = torch.tensor([0, 0, 0, 1, 1, 2, 2])
PIVOTS, OTHERS = (WORK[:, None] == WORK) & ~torch.eye(7, dtype=bool), WORK[:, None] != WORK


def affinity(a, b, temperature=0.2):
    return (torch.dot(a, b) / a.norm() / b.norm() / temperature).exp()


def mil_nce(z):
    near, far = ([sum(affinity(z[a], b) for b in z[mask[a]]) for a in range(7)] for mask in (PIVOTS, OTHERS))
    return sum(-(p / (p + n)).log() for p, n in zip(near, far, strict=True)) / 7


def info_nce(z, views, rivals):
    own, rest = [affinity(*pair) for pair in zip(z, views, strict=True)], []
    for a in range(7):
        rest.append(sum(affinity(z[a], rival) for rival in rivals[PIVOTS[a]]))
    return sum(-(p / (p + n)).log() for p, n in zip(own, rest, strict=True)) / 7


def dense_code(x, encoder, encoder_bias, bias, k):
    halves = ((x - bias) @ encoder.T + encoder_bias).chunk(2, -1)
    return torch.cat([(half * (half >= half.topk(k).values[..., -1:])).relu() for half in halves], -1)


def test_the_losses_are_the_formulas():
    z, views = random_vector(2, 7, 5).double()
    assert identity_loss(z, PIVOTS, OTHERS, 0.2).item() == pytest.approx(mil_nce(z).item())
    assert variation_loss(z, views, z, PIVOTS, 0.2).item() == pytest.approx(info_nce(z, views, z).item())


def test_the_contrast_waits_and_then_rises():
    assert [contrast_weight(step, 10, 0.2, 0.4) for step in range(10)] == [0, 0, 0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert contrast_weight(0, 10, 0, 0) == 1


@pytest.mark.parametrize("view", ["augment", "sibling"])
def test_the_sparse_step_has_the_gradients_of_a_dense_one(view, monkeypatch):
    monkeypatch.setattr(Budget, "of", lambda device: Budget(3200, 3200))
    settings = DictionarySettings(latents=10, k=3, warm_up=0, ramp=0, temperature=0.2, alpha_variation=0.3, view=view)
    trainer, (x, views) = DictionaryTrainer(settings, 6, CPU), random_vector(2, 7, 4, 6)
    state = trainer.state()
    dead = [1, 4, 17]
    state["idle"][dead] = settings.dead_after
    state["bias"] += 0.1
    state["encoder_bias"] -= 0.2
    copies = [one.detach().double().requires_grad_() for one in trainer.dictionary.parameters.values()]
    encoder, encoder_bias, decoder, bias = copies
    trainer.step(ContrastiveBatch(x, views, PIVOTS, OTHERS))

    x, (z, second) = x.double(), (dense_code(one.double(), encoder, encoder_bias, bias, 3) for one in (x, views))
    error, (identity, variation), second = x - z @ decoder - bias, z.mean(1).chunk(2, 1), second.mean(1)[:, 10:]
    revived = ((x - bias) @ encoder[dead].T + encoder_bias[dead]) @ decoder[dead]
    loss = (error.square().sum(-1) + (error.detach() - revived).square().sum(-1) / 32).mean()
    loss += 0.1 * mil_nce(identity) + 0.3 * info_nce(variation, second, second if view == "sibling" else variation)
    loss.backward()
    for ours, theirs in zip(trainer.dictionary.parameters.values(), copies, strict=True):
        assert_near(ours.grad, theirs.grad)
    assert_near(trainer.dictionary.decoder.detach().norm(dim=1), torch.ones(20))


def test_unscaling_keeps_the_codes_and_rescales_the_reconstruction():
    scaled, x, mean = Dictionary.random(6, 20, 2, 3, 0, CPU), random_vector(9, 6), random_vector(6, seed=1)
    scaled.bias.add_(0.3)
    raw = scaled.unscaled(mean, 7.0)
    assert_near(raw.encode(7 * x + mean).dense(20), scaled.encode(x).dense(20))
    assert_near(raw.decode(raw.encode(7 * x + mean)), 7 * scaled.decode(scaled.encode(x)) + mean)


def test_dead_latents_come_back_only_with_the_auxiliary_loss():
    def alive(revival):
        settings = DictionarySettings(latents=12, k=2, steps=150, warm_up=1, ramp=0, dead_after=3, revival=revival)
        trainer, x = (
            DictionaryTrainer(DictionarySettings(**vars(settings) | {"learning_rate": 0.02}), 16, CPU),
            random_vector(7, 20, 16) / 4,
        )
        trainer.state()["encoder_bias"][:6] = -0.5
        for _ in range(settings.steps):
            trainer.step(ContrastiveBatch(x, None, PIVOTS, OTHERS))
        return int(trainer.dictionary.encode(x.flatten(0, 1)).dense(24)[:, :6].any(0).sum())

    assert alive(0) == 0
    assert alive(1 / 32) >= 5


def addressed(keyed, perturbed=False):
    """Each vector is its own (work, rendition, passage, perturbed, position)."""
    table, renditions = [], []
    for work, name in np.ndindex(5, 4):
        windows = []
        for key in range(3 - (name == 0)):
            windows.append(RenditionWindow(len(table), key if keyed else None, len(table) + 1 if perturbed else None))
            table += [torch.tensor([[work, name, key, copy, at] for at in range(16)]).float() for copy in (0, 1)]
        renditions.append(Rendition(str(work), str(name), windows))
    return renditions, table.__getitem__


@pytest.mark.parametrize("view", ["augment", "resample", "sibling"])
def test_a_batch_has_its_pivots_and_views(view):
    sampler = BatchSampler(
        *addressed(True, True), DictionarySettings(works=3, renditions=3, windows=2, positions=4), view
    )
    for step in range(5):
        batch = sampler.batch(step, torch.zeros(5), 1.0)
        assert torch.equal(batch.anchors, sampler.batch(step, torch.zeros(5), 1.0, views=False).anchors)
        assert batch.anchors.shape == (18, 4, 5)
        assert (batch.anchors[..., 4] // 4 == torch.arange(4)).all()
        ours, theirs = batch.anchors[:, 0], batch.views[:, 0]
        work, rendition, key = (one[:, None] == one for one in ours.T[:3])
        assert torch.equal(batch.pivots, work & key & ~rendition)
        assert torch.equal(batch.other_works, ~work)
        assert batch.pivots.sum(1).tolist() == [2] * 18
        assert (ours == theirs)[:, :4].tolist() == [[True, True, view != "sibling", view != "augment"]] * 18
        assert (theirs[:, 2, None] == theirs[:, 2])[batch.pivots].all()
        if view == "resample":
            assert (batch.anchors[:, :, None, 4] != batch.views[:, None, :, 4]).all()


def test_without_keys_the_pivots_are_the_most_similar_windows():
    renditions, read = addressed(False)
    passages = 100 * torch.eye(3)
    sampler = BatchSampler(
        renditions,
        lambda row: torch.cat([read(row), passages[read(row)[:, 2].long()]], 1),
        DictionarySettings(pivots=2),
        "resample",
    )
    batch = sampler.batch(0, torch.zeros(8), 1.0)
    work, rendition, key = (one[:, None] == one for one in batch.anchors[:, 0].T[:3])
    assert batch.pivots.sum(1).tolist() == [2] * 55
    assert (work & key & ~rendition)[batch.pivots].all()


@pytest.mark.parametrize("width", [12, 200])
def test_the_scores_are_scikit_learns(width):
    works, performers = np.divmod(np.arange(72), 12)
    performers, held = performers % 4, np.arange(72) % 12 >= 7
    means = random_vector(72, width) + 0.4 * (
        random_vector(6, width, seed=1)[works] + random_vector(4, width, seed=2)[performers]
    )
    catalogue = Catalogue([Rendition(str(work), "", []) for work in works], held.tolist(), list(map(str, performers)))
    found = CodeScorer(catalogue, 0).of_means(means)

    centred, unit = means - means[held].mean(0), (means / means.norm(dim=1, keepdim=True)).numpy()

    def auc(same, other, rows):
        pairs = [(a, b) for a, b in combinations(rows, 2) if other[a] != other[b]]
        return roc_auc_score(
            [same[a] == same[b] for a, b in pairs], [affinity(centred[a], centred[b]) for a, b in pairs]
        )

    assert found["work_auc"][0] == pytest.approx(auc(works, performers, np.flatnonzero(held)))
    assert found["performer_auc"][0] == pytest.approx(auc(performers, works, np.flatnonzero(held)))
    without = [auc(works, performers, np.flatnonzero(held & (works != work))) for work in range(6)]
    assert sorted(found["work_auc"][1:]) == pytest.approx(sorted(without))
    probe = LogisticRegression(C=10, class_weight="balanced").fit(unit[~held], works[~held])
    assert found["work_probe"][0] == pytest.approx(balanced_accuracy_score(works[held], probe.predict(unit[held])))


def test_a_performer_who_is_only_a_work_in_disguise_is_not_found():
    works = np.arange(80) // 8
    catalogue = Catalogue([Rendition(str(w), "", []) for w in works], [True, False] * 40, list(map(str, works % 2)))
    assert CodeScorer(catalogue, 0).of_means(torch.eye(10)[works])["performer_probe"][0] <= 0.5


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.array([1.0, 2, 4, 8, 9])
    found = estimate(np.array([values.mean(), *(np.delete(values, i).mean() for i in range(5))]))
    assert found.high - found.value == pytest.approx(2.776445 * values.std(ddof=1) / math.sqrt(5))
