import shutil
from collections import Counter

import numpy as np
import pandas
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import interp
from interp.analyzers.dc_sae import runs
from interp.analyzers.dc_sae.directions import Directions
from interp.analyzers.dc_sae.training import DictionaryTrainer
from tests.analyzers.dc_sae.cases import PERFORMERS, WORKS, fit, planted_model, planted_rows, weights
from tests.models import assert_near, tiny_model

SITE = "resid_pre.0"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return interp.capture(planted_model()[0], planted_rows(), SITE, out=tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="module")
def planted(store):
    sizes = {"latents": 32, "k": 2, "steps": 250, "works": 8, "renditions": 4, "learning_rate": 0.01}
    return fit(None, store, **sizes, baselines=("plain", "alpha-0", "shuffled"))


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(DictionaryTrainer, "step", lambda *_: pytest.fail("Training began."))


def test_planted_factors_are_split_and_the_controls_do_not_split_them(planted):
    metrics = planted.metrics
    assert metrics["performer_gap"]["value"] > 0.5
    assert metrics["work_gap"]["value"] > 0.3
    assert metrics["identity"]["work_auc"]["value"] > 0.95
    assert metrics["variation"]["performer_auc"]["value"] > 0.95
    assert abs(metrics["controls"]["alpha-0"]["work_gap"]["value"]) < 0.15
    assert metrics["controls"]["shuffled"]["work_gap"]["value"] < 0.15


def test_the_planted_directions_are_rows_of_their_own_branch(planted):
    _, works, performers = planted_model()
    identity, variation = torch.nn.functional.normalize(planted.tensors["W_dec"], dim=1).chunk(2)
    for vectors, own, other in ((works, identity, variation), (performers, variation, identity)):
        unit = torch.nn.functional.normalize(vectors - vectors.mean(0), dim=1)
        assert (unit @ own.T).amax(1).mean() > max(0.8, (unit @ other.T).amax(1).mean())


def test_steering_vectors_point_at_the_planted_performer(planted):
    fitted, performers = planted, planted_model()[2]
    truth = performers[2] - performers[[0, 1, 3, 4, 5]].mean(0)
    directions, random = Directions(fitted.tensors, fitted.found, "p2", None, 2), np.random.default_rng(0)
    controls = [directions.of_random_features(random) for _ in range(20)]
    vectors = torch.stack([directions.of_features(), directions.of_means(), *controls])
    cosines = torch.cosine_similarity(vectors, truth[None])
    assert cosines[:2].min() > 0.8
    assert abs(cosines[2:].mean()) < 0.25
    assert_near(vectors.norm(dim=1), torch.full([22], fitted["scale"]))
    with pytest.raises(interp.InterpError, match=r"No training rendition is by 'p9'.*Performers: p0"):
        fitted.steer("p9")


def test_the_figures_and_galleries_are_those_of_saelens_codes(planted, store):
    sae, rows = planted.to_sae_lens(), store.rows
    x = torch.stack([row[SITE][1:] for row in store])
    with torch.no_grad():
        z, error = sae.encode(x), x - sae(x)
    held = {(one["work"], one["performer"]) for one in planted.data["renditions"] if one["held_out"]}
    held = torch.tensor([pair in held for pair in zip(rows.work, rows.performer, strict=True)])
    assert held.sum() == WORKS * 2 * 2
    fvu = error[held].square().sum() / (x[held] - x[held].mean((0, 1))).square().sum()
    assert planted.metrics["fvu"]["value"] == pytest.approx(fvu.item(), rel=1e-4)
    assert planted.metrics["variation"]["dead"] == (z[..., 32:].amax((0, 1)) == 0).float().mean()
    assert_near(planted.tensors["density"], (z > 0).float().mean((0, 1)))

    for feature in planted.tensors["density"].topk(6).indices.tolist():
        (gallery,) = planted.feature(feature)["galleries"]
        assert "The strongest examples in the corpus" in planted.feature(feature).to_html()
        own = z[..., feature]
        assert [one["peak"] for one in gallery["top"]] == pytest.approx(own.amax(1).topk(4).values.tolist(), rel=2e-3)
        for one in gallery["top"] + gallery["random"]:
            (row,) = [i for i in rows.index[rows.work == one["work"]] if store.token_ids(i)[1:] == one["token_ids"]][:1]
            assert one["values"] == pytest.approx(own[row].tolist(), rel=2e-3)
            assert one["performer"] == rows.performer[row]
        means = own.view(WORKS, PERFORMERS, -1).mean(2)
        for kind, groups in (("work", means.mean(1)), ("performer", means.mean(0))):
            spread = gallery["spread"][kind]
            assert spread["explained"] == pytest.approx(
                float(groups.var(correction=0) / means.var(correction=0)), abs=1e-4
            )
            assert spread["strongest"][0] == [
                f"{kind[0]}{groups.argmax()}",
                pytest.approx(float(groups.max() / groups.sum()), rel=1e-4),
            ]


def test_a_file_gives_its_stores_weights_whatever_its_performers(store, tmp_path):
    expected, frame = weights(fit(None, store, steps=3)), pandas.DataFrame(planted_rows())
    for name, changed in (("none", frame.drop(columns="performer")), ("other", frame.assign(performer=frame.work))):
        changed.to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True)
        fitted = fit(planted_model()[0], tmp_path / f"{name}.jsonl", site=SITE, steps=3)
        assert weights(fitted) == expected
        assert fitted.metrics["variation"]["performer_auc"] is None
        assert "Feature" in fitted.to_html()
    assert weights(fit(None, store, steps=3, seed=1)) != expected


def test_held_out_renditions_do_not_change_the_weights():
    rows = [row | {"split": "test" if row["rendition"] < 2 else "Train"} for row in planted_rows()[:48]]
    changed = [row | {"text": [3, 4, 5]} if row["split"] == "test" else row for row in rows]
    assert weights(fit(tiny_model("gpt2"), rows, site="embed")) == weights(
        fit(tiny_model("gpt2"), changed, site="embed")
    )


@pytest.mark.parametrize(("stop", "inside"), [(5, False), (17, False), (8, True)])
def test_a_resumed_fit_equals_an_uninterrupted_one_byte_for_byte(store, tmp_path, monkeypatch, stop, inside):
    settings = {"steps": 12, "dead_after": 1, "latents": 64, "baselines": ["plain"]}
    expected, step, taken = fit(None, store, **settings), torch.optim.Adam.step, []
    assert expected.tensors["history"][:, 3].max() > 0

    def counted(self):
        step(self)
        taken.append(1)
        if inside and len(taken) == stop:  # the weights have moved, and the rest has not
            raise KeyboardInterrupt

    def batch(self, *arguments, original=runs.BatchSampler.batch, **options):
        if not inside and len(taken) == stop:
            raise KeyboardInterrupt
        return original(self, *arguments, **options)

    monkeypatch.setattr(torch.optim.Adam, "step", counted)
    with monkeypatch.context() as patch:
        patch.setattr(runs.BatchSampler, "batch", batch)
        patch.setattr(runs, "_SECONDS_BETWEEN_SAVES", 0.0 if inside else 1e9)
        with pytest.raises(KeyboardInterrupt):
            fit(None, store, **settings, checkpoint=tmp_path)
    resumed = fit(None, store, **settings, checkpoint=tmp_path)
    assert len(taken) == 24 + inside
    assert weights(resumed) == weights(expected)
    assert resumed.metrics == expected.metrics


def test_a_checkpoint_of_another_run_is_refused_and_kept(store, tmp_path):
    fit(None, store, checkpoint=tmp_path / "run")
    file = tmp_path / "run/dc-sae.safetensors"
    before, model = file.read_bytes(), planted_model()[0]
    for given, data, settings, message in (
        (None, store, {"k": 3}, "its k is 2, not 3"),
        (model, planted_rows(), {"site": "mlp_post.0"}, "width 32, and this site has width 128"),
        (model, planted_rows(), {"site": "resid_post.0"}, "other activations"),
        (model, planted_rows()[::-1], {"site": SITE}, "other rows"),
    ):
        with pytest.raises(interp.InterpError, match=message):
            fit(given, data, checkpoint=tmp_path / "run", **settings)
        shutil.rmtree(tmp_path / "run/activations", ignore_errors=True)
    assert file.read_bytes() == before
    file.write_bytes(before[:100])
    with pytest.raises(interp.InterpError, match="damaged"):
        fit(None, store, checkpoint=tmp_path / "run")


def without(column):
    return lambda rows: [{key: value for key, value in row.items() if key != column} for row in rows]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda rows: rows[:-10], {}, "1 of the 12 works has only one rendition: 'w11'"),
        (lambda rows: rows[:24], {}, "There are 2 works, and a DC-SAE needs at least 3"),
        (lambda rows: [row for row in rows[:36] if row["rendition"] < 2], {}, "Nothing can be held out"),
        (without("rendition"), {}, "row 0: 'rendition' is missing"),
        (lambda rows: [rows[0] | {"key": None}, *rows[1:]], {}, "row 1: 'key' is filled in some rows"),
        (lambda rows: [row | {"key": i} for i, row in enumerate(rows)], {}, "No two renditions of the work 'w0' share"),
        (lambda rows: [rows[0] | {"performer": "x"}, *rows[1:]], {}, "row 1: 'performer' is 'p0', but an earlier"),
        (lambda rows: [row | {"split": "train" if row["rendition"] == 0 else "test"} for row in rows], {}, "outside"),
        (lambda rows: [row | {"split": "exam"} for row in rows], {}, "'split' is train, validation or test"),
        (list, {"d_in": 768}, "`d_in` is 768, but 'resid_post.1' has width 32"),
        (list, {"k": 17}, "only 16 `latents`"),
        (list, {"site": "resid_post.*"}, "names 3"),
        (list, {"site": "pattern.1"}, "key axis"),
        (list, {"device": "abacus"}, "Cannot train on the device"),
    ],
)
def test_what_cannot_be_trained_on_is_explained_before_capturing(change, settings, message, tmp_path, untrained):
    with pytest.raises(interp.InterpError, match=message):
        fit(tiny_model("gpt2"), change(planted_rows()), store=tmp_path / "acts", **settings)
    assert not (tmp_path / "acts").exists()


def test_a_store_that_does_not_suit_is_explained_before_training(store, tmp_path, untrained):
    single = interp.capture(tiny_model("gpt2"), planted_rows()[::2], ["embed", "z.0"], out=tmp_path / "single")
    pooled = interp.capture(tiny_model("gpt2"), planted_rows()[::2], "embed", out=tmp_path / "pooled", pool="mean")
    for model, data, settings, message in (
        (None, store, {"d_in": 8}, "has width 32"),
        (None, store, {"view": "augment"}, "needs a perturbed copy"),
        (None, store, {"max_tokens": 4}, "in a store already"),
        (None, store, {"skip": 8}, "No row is longer"),
        (tiny_model("gpt2", seed=3), store, {}, "another model"),
        (None, single, {}, "several sites"),
        (None, single, {"site": "embed", "view": "sibling"}, "the work 'w0' has not"),
        (None, pooled, {}, "at every position"),
    ):
        with pytest.raises(interp.InterpError, match=message):
            fit(model, data, **settings)


def test_the_view_follows_the_data_and_long_texts_are_windows():
    model, rows = tiny_model("gpt2"), without("key")(planted_rows()[:96:2])
    copies = [row | {"text": row["text"][::-1], "perturbed": "TRUE"} for row in rows]
    assert fit(model, rows)["view"] == "resample"
    assert fit(model, rows, max_tokens=4)["view"] == "sibling"
    augmented = fit(model, rows + copies)
    assert (augmented["view"], len(augmented["renditions"])) == ("augment", 48)
    assert "48 windows with no position after the first 1" in " ".join(fit(model, rows, max_tokens=7).cautions)


def test_works_of_two_renditions_are_held_out_whole():
    fitted = fit(tiny_model("gpt2"), [row for row in planted_rows() if row["rendition"] < 2], baselines=["shuffled"])
    assert list(Counter(one["work"] for one in fitted["renditions"] if one["held_out"]).values()) == [2] * 4
    assert fitted.metrics["identity"]["work_probe"] is None
    assert fitted.metrics["identity"]["work_auc"] is not None


def test_evaluation_reads_a_bounded_sample_and_missing_controls_are_said(store):
    with pytest.warns(interp.InterpWarning) as cautions:
        fitted = interp.fit(None, store, "dc-sae", latents=8, k=2, steps=2, evaluated=24, baselines=["plain"])
    assert "Not trained, as `baselines` asks: alpha-0, shuffled" in str(cautions[0].message)
    assert (len(fitted["renditions"]), fitted["sizes"]) == (24, {"train": 48, "test": 8})


def test_validation_rows_are_trained_on_and_an_explicit_share_beats_the_column():
    parts = ["test", "test", "dev", "fit", "Validation", "train"]
    rows = [row | {"split": parts[row["rendition"]]} for row in planted_rows()[:48]]

    def held(**settings):
        fitted = fit(tiny_model("gpt2"), rows, site="embed", steps=1, **settings)
        return Counter(one["rendition"] for one in fitted["renditions"] if one["held_out"])

    assert held() == {"0": 4, "1": 4}
    assert held(held_out=0.5).total() == 12


def test_a_checkpoint_outlives_a_new_setting_and_says_its_format(store, tmp_path):
    expected, file = weights(fit(None, store, steps=2, checkpoint=tmp_path)), tmp_path / "dc-sae.safetensors"
    with safe_open(file, "pt") as opened:
        record, tensors = opened.metadata(), {key: opened.get_tensor(key).clone() for key in opened.offset_keys()}
    save_file(tensors, file, {key: value for key, value in record.items() if key != "revival"})
    assert weights(fit(None, store, steps=2, checkpoint=tmp_path)) == expected
    for change, message in (({"format": "2"}, "checkpoint format 2"), ({"kind": "other"}, "no DC-SAE's checkpoint")):
        save_file(tensors, file, record | change)
        with pytest.raises(interp.InterpError, match=message):
            fit(None, store, steps=2, checkpoint=tmp_path)
