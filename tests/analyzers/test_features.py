"""Expected values come from encoding each window alone, with SAELens and plain torch."""

import json
from collections import Counter

import pytest
import torch
from sklearn.metrics import r2_score

import interp
from interp.analyzers.features import SAEFeatures
from interp.analyzers.fitting import windows
from interp.analyzers.fitting.gallery import Gallery
from tests.interop.peers import TEXTS, random_sae, raw

pytestmark = pytest.mark.filterwarnings("ignore:The SAE's explained variance")
SITE = "resid_pre.1"
WORDS = ["it", "met", "a", "bird", "to", "then", "xylophone"]
CORPUS = [" ".join(WORDS[(row * step) % 7] for step in range(row % 9)) + "." * row for row in range(1, 30)]


def by_hand(sae):
    """Every corpus token's row, index, activation and features, in windows of a BOS and 11 tokens."""
    places, vectors = [], []
    for row, text in enumerate(CORPUS):
        ids = raw().vocabulary.encode(text)
        for start in range(0, len(ids), 11):
            vectors.append(raw().capture([0, *ids[start : start + 11]], SITE)[SITE][0, 1:])
            places += [(row, start + index) for index in range(len(vectors[-1]))]
    x = torch.cat(vectors)
    return places, x, sae.encode(x).detach()


def test_streamed_examples_and_figures_equal_those_of_the_whole_corpus(monkeypatch):
    monkeypatch.setattr(windows, "_BATCH_TOKENS", 100)
    sae = random_sae("topk", context_size=12)
    places, x, features = by_hand(sae)
    chosen = features.count_nonzero(0).topk(3).indices.tolist()
    corpus = interp.trace(raw(), TEXTS, "sae-features", sae=sae, features=chosen, corpus=CORPUS, examples=3)["corpus"]

    explained = corpus["fit"]["explained_variance"]
    assert explained["value"] == pytest.approx(r2_score(x, sae(x).detach(), multioutput="variance_weighted"), rel=1e-4)
    assert explained["low"] < explained["value"] < explained["high"]
    assert corpus["fit"]["tokens"] == len(x)
    assert corpus["fit"]["active_per_token"] == pytest.approx(features.count_nonzero() / len(x))
    for feature, gallery in zip(chosen, corpus["features"], strict=True):
        values = dict(zip(places, features[:, feature].tolist(), strict=True))
        peaks = {}
        for (row, token), value in values.items():
            peaks[row, token // 11] = max(value, peaks.get((row, token // 11), 0))
        assert [one["activation"] for one in gallery["top"]] == pytest.approx(sorted(peaks.values())[:-4:-1], rel=1e-4)
        assert gallery["active"] == features[:, feature].count_nonzero()
        for one in gallery["top"] + gallery["random"]:
            assert one["activation"] == pytest.approx(values[one["row"], one["position"]], rel=1e-4)
            assert one["token_ids"][one["index"]] == raw().vocabulary.encode(CORPUS[one["row"]])[one["position"]]


def test_the_random_examples_are_uniform_over_active_tokens():
    values = torch.tensor([[0.0, 9, 1, 0, 2], [0, 0, 0, 0, 5]])[..., None]
    drawn = Counter()
    for seed in range(400):
        gallery = Gallery([0], 1, seed)
        for row in range(2):
            gallery.add([windows.Window([1] * 5, row, 0)], values[row : row + 1])
        drawn[gallery.summary(8, list)[0].random[0].activation] += 1
    assert set(drawn) == {9, 1, 2, 5}
    assert all(70 < count < 130 for count in drawn.values())


def test_an_sae_that_fits_beats_its_control():
    _, x, _ = by_hand(sae := random_sae(context_size=12))
    basis = torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:8]
    with torch.no_grad():  # the first eight principal components, each as two features
        sae.W_dec.zero_()[:16] = torch.cat([basis, -basis])
        sae.W_enc.copy_(sae.W_dec.T)
        sae.b_enc.zero_()
        sae.b_dec.copy_(x.mean(0))
    fit = SAEFeatures(sae=sae, features=0, corpus=CORPUS).run(raw(), [])["corpus"]["fit"]
    power = torch.linalg.svdvals(x - x.mean(0)).square()
    assert fit["explained_variance"]["value"] == pytest.approx(float(power[:8].sum() / power.sum()), rel=1e-3)
    assert fit["control"]["value"] == pytest.approx(8 / 32, abs=0.1)


@pytest.mark.parametrize("at", [None, -1])
def test_a_prompts_strongest_features_leave_out_its_first_token(at):
    sae = random_sae("abstopk")
    (shown,) = interp.trace(raw(), TEXTS[0], "sae-features", sae=sae, top=4, at=at)["features"]
    features = sae.encode(raw().capture(TEXTS[0], SITE)[SITE][0]).detach()
    expected = features[1 if at is None else -1 :].abs().amax(0).topk(4)
    assert [one["feature"] for one in shown] == expected.indices.tolist()
    assert [abs(one["activation"]) for one in shown] == pytest.approx(expected.values.tolist())


def test_corpus_tokens_stops_the_reading():
    def endless():
        while True:
            yield " it met a bird"

    result = interp.trace(raw(), TEXTS, "sae-features", sae=random_sae(), corpus=endless(), corpus_tokens=50)
    assert (result["corpus"]["fit"]["tokens"], result["corpus"]["complete"]) == (50, False)
    assert "the first" in repr(result)


def test_a_poor_fit_and_an_override_are_cautions():
    with pytest.warns(interp.InterpWarning) as caught:
        result = interp.trace(raw(), TEXTS, "sae-features", sae=random_sae(model_name="gpt2"), check_model=False)
    assert [str(one.message) for one in caught] == result.cautions
    assert "trained on 'gpt2'" in result.cautions[0]
    assert "explained variance" in result.cautions[1]


def test_the_command_takes_a_folder_and_a_file(tmp_path, capsys):
    from interp.cli.tracing import trace

    raw().module.save_pretrained(tmp_path / "tiny")
    raw().tokenizer.save_pretrained(tmp_path / "tiny")
    random_sae().save_model(tmp_path / "sae")
    (tmp_path / "corpus.txt").write_text("\n".join(CORPUS))
    settings = [f"sae={tmp_path / 'sae'}", f"corpus={tmp_path / 'corpus.txt'}", "features=3,5", "at=-1"]
    trace(TEXTS[0], analyzers=["sae-features"], settings=settings, model=str(tmp_path / "tiny"), json="-")
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [gallery["feature"] for gallery in result["corpus"]["features"]] == [3, 5]
    assert result["corpus"]["rows"] == len(CORPUS)
