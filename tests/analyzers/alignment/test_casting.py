import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from scipy.special import erf, expit, softmax
from scipy.stats import entropy
from sklearn.neighbors import NearestNeighbors

import interp
from interp.analyzers.alignment.casting.adapter import relational_loss
from interp.analyzers.conformance import sample_data, sample_model
from interp.engine import tiny_module
from interp.engine.architecture.tiny_models import tiny_processor
from tests.analyzers.alignment.cases import command, halves, pictures, token_rows
from tests.analyzers.alignment.conforming import other_model
from tests.models import ROWS, assert_near, random_vector, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The cast is not clearly")
RANDOM = np.random.default_rng(0)
LABELS, IDS = RANDOM.integers(8, size=600), np.arange(600)
SOURCE = 2 * RANDOM.normal(size=(8, 4))[LABELS] + 0.3 * RANDOM.normal(size=(600, 4))
TARGET = np.hstack([SOURCE, 5 * RANDOM.normal(size=(600, 28))]) @ RANDOM.normal(size=(32, 32)) + 7
DATA = {"h": TARGET, "label": LABELS, "id": IDS, "split": halves(600)}
BRIEF = {"steps": 80, "batch_size": 64, "learning_rate": 0.03}


def shadow_of(rows=slice(None), source=SOURCE):
    return interp.fit(None, {"u": source[rows], "id": IDS[rows]}, "shadow")


@pytest.fixture(scope="module")
def cast():
    return interp.fit(None, DATA, "cast", shadow=shadow_of(slice(None, None, -1)), **BRIEF)


def accuracy(features):
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(features).kneighbors()[1][:, 0]
    return (LABELS[1::2][nearest] == LABELS[1::2]).mean()


def test_the_relational_loss_is_the_mean_kl_between_neighbourhoods():
    def rows(x):
        unit = x / np.linalg.norm(x, axis=1, keepdims=True)
        return [softmax(np.delete(unit @ one, index) / 0.1) for index, one in enumerate(unit)]

    student, teacher = TARGET[:9], SOURCE[:9]
    expected = np.mean([entropy(p, q) for p, q in zip(rows(teacher), rows(student), strict=True)])
    assert relational_loss(torch.tensor(student), torch.tensor(teacher)).item() == pytest.approx(expected)


def test_a_cast_recovers_what_the_source_knows_and_a_shuffled_cache_does_not(cast):
    found, held = {name: one["value"] for name, one in cast["accuracy"].items()}, TARGET[1::2]
    assert found["cast"] > max(found["target"], found["whitened"], found["shuffled"]) + 0.25
    expected = {"cast": cast.transform(held), "adapter": cast.transform(held, head=False), "target": held}
    for name, features in (expected | {"source": SOURCE[1::2]}).items():
        assert found[name] == pytest.approx(accuracy(features))
    assert found["ridge"] == pytest.approx(found["source"], abs=0.02)  # the source is linear in the target
    assert cast["gain"] == pytest.approx(found["cast"] - found["target"])


def test_the_saved_weights_are_those_of_the_papers_formulas(cast, tmp_path):
    fusion = interp.fit(None, DATA, "cast", shadow=shadow_of(), method="fusion", **BRIEF)
    for fitted in (cast, fusion):
        opened = interp.open(fitted.save(tmp_path / "cast"))
        w = {name: tensor.double().numpy() for name, tensor in opened.tensors.items()}
        z = TARGET @ w["up"].T
        hidden = z * expit(z) * (SOURCE @ w["value"].T) if fitted is fusion else z * (1 + erf(z / 2**0.5)) / 2
        adapted = TARGET + np.tanh(w["gate"]) * (hidden @ w["down"].T)
        opened = opened.with_source(SOURCE) if fitted is fusion else opened
        assert_near(opened.transform(TARGET, head=False), torch.tensor(adapted))
        assert_near(opened.transform(TARGET), torch.tensor((adapted - w["mean"]) @ w["head"].T))
    with pytest.raises(interp.InterpError, match="with_source"):
        fusion.transform(TARGET)
    with pytest.raises(interp.InterpError, match="would be ignored"):
        cast.with_source(SOURCE).transform(TARGET)


def test_held_out_items_play_no_part_so_a_shadow_without_them_gives_the_same_cast(cast):
    data = {key: value for key, value in DATA.items() if key != "split"}
    outside = interp.fit(None, data, "cast", shadow=shadow_of(slice(None, None, 2)), **BRIEF)
    assert (outside["sizes"], outside["paired_by"], outside["outside"]) == ({"train": 300, "test": 300}, "id", True)
    assert all(torch.equal(tensor, cast.tensors[name]) for name, tensor in outside.tensors.items())
    assert "source" not in outside["accuracy"]


def test_training_does_not_depend_on_the_features_units():
    usual, scaled = (
        interp.fit(None, DATA | {"h": TARGET * scale}, "cast", shadow=SOURCE / scale, method="fusion", steps=5)
        for scale in (1, 1024)
    )
    assert_near(scaled.with_source(SOURCE / 1024).transform(TARGET * 1024), usual.with_source(SOURCE).transform(TARGET))


def test_a_task_is_given_the_datas_rows_and_is_learnt():
    seen, noise = set(), np.random.default_rng(2).normal(size=(600, 4))
    narrow = BRIEF | {"hidden": 1, "steps": 160}  # a wide adapter learns 290 rows by heart

    def task(features, rows):
        seen.update(rows.tolist())
        return 10 * torch.nn.functional.cross_entropy(features[:, :8], torch.tensor(LABELS)[rows])

    with pytest.warns(interp.InterpWarning, match="20 of the 600 rows are not in the shadow"), torch.no_grad():
        fitted = interp.fit(None, DATA, "cast", shadow=shadow_of(slice(20, None), noise), task=task, **narrow)
    assert seen == set(range(20, 600, 2))
    assert (fitted.transform(TARGET[1::2])[:, :8].argmax(1).numpy() == LABELS[1::2]).mean() > 0.7
    labelled = interp.fit(None, DATA, "cast", shadow=noise, task="labels", **BRIEF)
    assert labelled["gain"] > 0.15


def test_a_shadow_that_teaches_nothing_is_warned_of():
    with pytest.warns(interp.InterpWarning, match="not clearly better"):
        fitted = interp.fit(None, TARGET, "cast", shadow=np.random.default_rng(1).normal(size=(600, 4)), steps=5)
    assert fitted["measure"] == "neighbours"
    assert fitted["neighbours"]["cast"]["value"] == pytest.approx(10 / 199, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"id": IDS + 500}, {}, "ids do not match: 500 of 600"),
        ({"h": TARGET * np.nan}, {}, "NaN"),
        ({"h": TARGET * 0}, {}, "constant"),
        ({}, {"rank": 151}, "Too few items for rank 151"),
        ({}, {"task": lambda features, rows: 1.0}, "must return one number"),
        ({}, {"task": lambda features, rows: features.sum() * torch.inf}, "no longer finite"),
        ({"label": IDS * 0}, {"task": "labels"}, "two classes"),
    ],
)
def test_what_cannot_be_cast_is_refused(changes, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.fit(None, DATA | changes, "cast", shadow=shadow_of(), **settings)


def cast_into(model, rows, **settings):
    return interp.fit(model, rows, "cast", shadow=random_vector(len(rows), 5), steps=6, learning_rate=0.2, **settings)


@pytest.mark.parametrize("method", ["guidance", "fusion"])
@pytest.mark.parametrize(("family", "pool"), [("bert", "mean"), ("bert", "first"), ("gpt2", "mean"), ("gpt2", "last")])
def test_with_the_edit_the_pooled_features_are_the_adapters_output(family, pool, method):
    model, site = tiny_model(family), "resid_post.1"
    fitted = cast_into(model, token_rows(40), site=site, pool=pool, method=method)
    fitted = fitted.with_source(random_vector(3, 5)) if method == "fusion" else fitted
    plain, expected = model.capture(ROWS, site, pool=pool)[site], fitted.embed(model, ROWS, head=False)
    assert (expected - plain).norm() > 0.05 * plain.norm()
    ids = torch.tensor([[*row, *[0] * (7 - len(row))] for row in ROWS])
    with model.edit(fitted):
        assert_near(model.capture(ROWS, site, pool=pool)[site], expected)
        own = model.module(ids, attention_mask=ids > 0, output_hidden_states=True).hidden_states[2].detach()
        with pytest.raises(interp.InterpError, match="twice"):
            fitted.embed(model, ROWS)
    short = own[1, :3]
    assert_near({"mean": short.mean(0), "first": short[0], "last": short[-1]}[pool], expected[1])


def test_in_a_causal_model_no_token_learns_of_a_later_one_and_a_mean_refuses_to_generate():
    model = tiny_model("gpt2")
    with model.edit(cast_into(model, token_rows(40))):
        logits = model.capture([ROWS[0], ROWS[0][:4]], "logits")["logits"]
        assert_near(logits[0, :4], logits[1, :4])
        with pytest.raises(interp.InterpError, match="pool='last'"):
            model.generate(ROWS, max_new_tokens=2)
    with model.edit(cast_into(model, token_rows(40), pool="last")):
        cached, whole = (model.generate(ROWS, max_new_tokens=3, use_cache=flag).token_ids for flag in (True, False))
    assert cached == whole


def test_the_edit_adapts_a_convolutional_map_and_a_clips_own_frames():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        resnet = interp.load(transformers.ResNetModel(config).eval(), processor=tiny_processor("vit"))
    whisper = interp.load(tiny_module("whisper"), processor=tiny_processor("whisper"))
    clips = [interp.Audio(np.sin(np.arange(3000 + 200 * i) / (2 + i / 9)), 16000) for i in range(24)]
    for model, inputs, site in (
        (resnet, pictures(24), None),
        (resnet, pictures(24), "encoder.stages.0"),
        (whisper, clips, None),
    ):
        fitted = cast_into(model, [{model.modality: one} for one in inputs], site=site)
        expected, site = fitted.embed(model, inputs[:3], head=False), fitted["target"]["site"]
        with model.edit(fitted):
            assert_near(model.capture(inputs[:3], site, pool="mean")[site], expected)


def test_a_shadow_is_moved_and_cast_from_the_command_line_without_its_source(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, target = [row | {"id": f"q{index}"} for index, row in enumerate(sample_data())], sample_model()
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    monkeypatch.setattr("interp.cli.options.load_model", lambda name, *_, **__: {"a": other_model(), "b": target}[name])
    assert command(capsys, "fit shadow --model a --data rows.json --out made")[0] == 0
    shadow = interp.open(shutil.move("made", "moved"))
    assert shadow["ids"][1] == "q1"
    assert bytes(shadow["hashes"][1].tolist()) == hashlib.sha256(rows[1]["text"].encode()).digest()
    assert all(b" gave" not in path.read_bytes() for path in (tmp_path / "moved").iterdir())
    code, out, _ = command(capsys, "fit cast --model b --data rows.json --set shadow=moved --set steps=3 --out cast")
    assert code == 0
    assert all(name in out for name in ("target alone", "whitened", "ridge", "shuffled cache", "source"))
    assert interp.open("cast").embed(target, ["Ann met"]).shape == (1, 5)
    assert command(capsys, "fit alignment --data moved --set target=moved --out map")[0] == 0
    renumbered = [row | {"id": other["id"]} for row, other in zip(rows, rows[::-1], strict=True)]
    with pytest.raises(interp.InterpError, match="ids do not match the inputs"):
        interp.fit(target, renumbered, "cast", shadow="moved")
    with pytest.raises(interp.InterpError, match="not a shadow"):
        interp.fit(target, rows, "cast", shadow="cast")
