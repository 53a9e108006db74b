import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import interp
from interp.analyzers.alignment.reading.sources import Request, open_features
from interp.analyzers.alignment.reading.splitting import split_items
from interp.engine import tiny_module, untrained_copy
from interp.engine.architecture.tiny_models import tiny_processor
from tests.analyzers.alignment.cases import QUICK, align, command, pictures, plain_means, token_rows, views
from tests.analyzers.alignment.conforming import other_model
from tests.models import footprint, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:(An untrained target|Maps fitted on shuffled)")
X, Y, _ = views(120)
IDS = np.array([f"item {number}" for number in range(120)])
ORDER = np.random.default_rng(0).permutation(120)


@pytest.fixture(scope="module")
def encoders():
    return tiny_model("bert"), tiny_model("distilbert")


def test_models_stores_and_matrices_give_one_result(encoders, tmp_path):
    (bert, other), rows = encoders, token_rows(90)
    expected = align(plain_means(bert, rows, 2), plain_means(other, rows, 2))["displacement"]
    ours = interp.capture(bert, rows, "resid_post.*", out=tmp_path / "ours")  # every position
    theirs = interp.capture(other, rows[::-1], "resid_post.*", pool="mean", out=tmp_path / "theirs")
    for model, data, target in (
        (bert, rows, other),
        (None, ours, theirs),
        (None, ours, other),
        (bert, rows, theirs.path),
    ):
        fitted = interp.fit(model, data, "alignment", target=target, untrained=False, **QUICK)
        assert fitted["displacement"] == pytest.approx(expected, abs=1e-4)
        assert np.shape(fitted["layers"]["displacement"]) == (3, 3)
        fitted.check(bert)
        fitted.check_target(other)
    with pytest.raises(interp.InterpError, match="another model"):
        fitted.check_target(bert)


def test_every_layer_comes_from_one_pass_of_each_model(encoders, monkeypatch):
    calls, capture = [], interp.Model.capture
    monkeypatch.setattr(interp.Model, "capture", lambda m, *a, **k: calls.append(m) or capture(m, *a, **k))
    interp.fit(encoders[0], token_rows(60), "alignment", target=encoders[1], untrained=False, permutations=19)
    assert calls == list(encoders)


def test_the_untrained_control_is_a_fresh_copy_whether_it_is_run_or_stored(encoders, tmp_path):
    (bert, other), rows = encoders, token_rows(90)
    before, state = footprint(other.module), torch.get_rng_state()
    fresh = untrained_copy(other)
    assert torch.equal(state, torch.get_rng_state())
    assert fresh.module.get_input_embeddings().weight.std().item() == pytest.approx(0.02, rel=0.1)
    expected = align(plain_means(bert, rows, 2), plain_means(fresh, rows, 2))["displacement"]
    stored = interp.capture(fresh, rows[5:] + rows[:5], "resid_post.-1", pool="mean", out=tmp_path / "fresh")
    theirs = interp.capture(other, rows[::-1], "resid_post.-1", pool="mean", out=tmp_path / "theirs")
    as_matrix = plain_means(fresh, rows[::-1], 2)
    for target, untrained in ((other, None), (theirs, stored), (theirs, as_matrix)):
        fitted = interp.fit(bert, rows, "alignment", target=target, untrained=untrained, layers=False, **QUICK)
        assert fitted["untrained"] == pytest.approx(expected, abs=1e-4)
    assert footprint(other.module) == before
    with pytest.raises(interp.InterpError, match="No untrained copy"):
        untrained_copy(interp.load(torch.nn.Linear(2, 2)))


def test_a_text_model_and_an_image_model_read_their_own_columns_of_one_file(encoders, tmp_path):
    vision = interp.load(tiny_module("dinov2"), processor=tiny_processor("dinov2"))
    rows, images = token_rows(45), pictures(45)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    lines = [json.dumps({"caption": row["text"], "image": f"{index}.png"}) for index, row in enumerate(rows)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    settings = {"target": vision, "columns": {"text": "caption"}, "layers": False, **QUICK}
    fitted = interp.fit(encoders[0], tmp_path / "pairs.jsonl", "alignment", **settings)
    with torch.no_grad():
        pooled = vision.module(**vision.processor(images=images, return_tensors="pt")).pooler_output
    assert fitted["displacement"] == pytest.approx(
        align(plain_means(encoders[0], rows, 2), pooled)["displacement"], abs=1e-4
    )
    with pytest.raises(interp.InterpError, match="has no 'image'"):
        interp.fit(encoders[0], rows, "alignment", target=vision)


def test_rows_are_matched_by_id_in_any_order_and_spelling():
    numbers = np.arange(120)
    fitted = align({"x": X, "id": numbers}, {"y": Y[ORDER], "id": numbers[ORDER].astype(str)})
    assert fitted["displacement"] == pytest.approx(align(X, Y)["displacement"])
    assert fitted["paired_by"] == "id"


def spoilt(x, value):
    x = x.copy()
    x[7, 3] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        ({"x": X, "id": IDS}, {"y": Y[1:], "id": IDS[1:]}, {}, "ids do not match: 1 of 120 .* such as 'item 0'"),
        ({"x": X[1:], "id": IDS[1:]}, {"y": Y, "id": IDS}, {}, "only in the target matrix"),
        ({"x": X, "id": IDS[[0, *range(119)]]}, Y, {}, "'item 0' appears twice"),
        (X, Y[1:], {}, "120 items and the target matrix has 119"),
        ({"x": X, "label": ORDER % 3}, {"y": Y, "label": np.arange(120) % 3}, {}, "labels disagree"),
        (X, Y, {"rank": 41}, "Too few items for rank 41: 80 are left.* at most 40"),
        (X, Y, {"rank": 9}, "vary along only 8 direction"),
        (X[:9], Y[:9], {}, "Too few items"),
        (X, Y, {"held_out": 120}, "leaves none"),
        (X, np.ones_like(Y) * 0.1, {}, "target matrix are constant"),
        (np.zeros_like(X), Y, {}, "source matrix are constant"),
        (spoilt(X, np.nan), Y, {}, "NaN or infinity in 1 row.*row 7"),
        (X, spoilt(Y, -np.inf), {}, "target matrix hold NaN or infinity"),
        (X[:, 0], Y, {}, r"matrices \[item, d\]"),
        (X.astype(str), Y, {}, "array of numbers"),
        ({"x": X, "id": IDS[1:]}, Y, {}, "a row for each item"),
        ({"x": X, "split": np.array(["test"] * 120)}, Y, {}, "both train and test"),
        (X, Y, {"site": "feature"}, "Did you mean 'features'"),
        (X, Y, {"level": "concept", "permutations": 19}, "needs a column 'label'"),
        ({"x": X, "label": IDS}, {"y": Y, "label": ORDER}, {"level": "concept", "permutations": 19}, "labels do not"),
        (X, Y, {"whiten": False}, "widths must be equal"),
        (X, Y, {"untrained": True}, "made from a model"),
        (X, [[1.0, 2.0]], {}, "`target` is a model"),
        (X, Y, {"permutations": 5}, "at least 19"),
    ],
)
def test_what_cannot_be_aligned_is_refused_by_name(x, y, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        align(x, y, **settings)


def test_ids_are_checked_against_the_inputs_before_any_model_runs(encoders, tmp_path, monkeypatch):
    (bert, other), rows = encoders, token_rows(60)

    def numbered(own):
        return [row | {"id": index} for index, row in enumerate(own)]

    theirs = interp.capture(other, numbered(rows), "resid_post.-1", pool="mean", out=tmp_path / "theirs")
    with pytest.warns(interp.InterpWarning, match="60 of 60 ids.*another input"):
        interp.fit(bert, numbered(token_rows(60, seed=1)), "alignment", target=theirs, **QUICK)
    monkeypatch.delattr(interp.Model, "capture")
    with pytest.raises(interp.InterpError, match="ids do not match the inputs"):
        interp.fit(bert, numbered(rows[::-1]), "alignment", target=theirs)
    with pytest.raises(interp.InterpError, match="inputs do not match: 1 of 60"):
        interp.fit(bert, [{"text": [1, 2]}, *({"text": r["text"]} for r in rows[1:])], "alignment", target=theirs)
    with pytest.raises(interp.InterpError, match="pooled already"):
        interp.fit(bert, rows, "alignment", target=theirs, target_pool="last")


def test_copies_and_groups_stay_on_one_side():
    rows = [{"text": f"Item {i}" if i < 30 else f" item  {i - 30}", "group": i // 2} for i in range(40)]
    split = split_items(open_features(other_model(), rows, Request(rows, "source")), 0.5, 0)
    for key in (lambda i: i % 30, lambda i: i // 2):
        assert not set(map(key, split.fit)) & set(map(key, split.test))
    assert len(split.fit) + len(split.test) == 40


def test_a_given_split_loses_the_test_items_that_are_fitted_on():
    split = np.array(["train"] * 80 + ["TEST"] * 41)
    with pytest.warns(interp.InterpWarning, match="1 test item"):
        fitted = align({"x": X[[*range(120), 0]], "split": split}, Y[[*range(120), 0]])
    assert fitted["sizes"] == {"train": 80, "test": 40}


def test_the_command_reads_matrices_however_they_are_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("x.npz", features=np.asfortranarray(X.astype(">f8")), ID=IDS.astype(bytes), note=np.arange(3))
    np.savez("y.npz", features=Y[ORDER], ids=IDS[ORDER])
    np.save("y.npy", Y)
    safetensors.numpy.save_file({"y": Y}, "y.safetensors")
    for target in ("y.npz", "y.npy", "y.safetensors"):
        line = f"fit alignment --data x.npz --set target={target} --set held_out=30 --out map --json -"
        code, out, _ = command(capsys, f"{line} --set permutations=0")
        assert code == 0
        assert json.loads(out)["metrics"]["displacement"] == pytest.approx(align(X, Y, held_out=30)["displacement"])
    np.savez("objects.npz", features=Y, id=IDS.astype(object))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "y.npz").read_bytes()[:900])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "y.csv").write_text("1,2\n")
    causes = {"objects.npz": "astype(str)", "cut.npz": "cut short", "empty.npy": "cut short", "no.npy": "Cannot read"}
    for target, cause in (causes | {"y.csv": ".npz"}).items():
        code, _, err = command(capsys, f"fit alignment --data x.npz --set target={target} --out other")
        assert code == 2
        assert cause in err


def test_layers_are_numbers_or_sites(encoders):
    settings = {"target": encoders[1], "untrained": False, "layers": [0, 1], "target_layers": 0, **QUICK}
    fitted = interp.fit(encoders[0], token_rows(30), "alignment", **settings)
    assert fitted["sites_compared"] == [[f"resid_post.{n}" for n in layers] for layers in ((0, 1, 2), (0, 2))]


def test_a_store_of_windows_keeps_the_users_groups_and_each_text_whole(encoders, tmp_path):
    rows = [{"text": [3 + i, 40, 41, 42, 3 + i, 50, 51, 52], "groups": i // 2} for i in range(24)]
    store = interp.capture(encoders[0], rows, "resid_post.0", out=tmp_path, max_tokens=4, too_long="windows")
    split, texts = split_items(open_features(None, store, Request(store, "source")), 0.5, 0), store.rows["_row"]
    assert len(store) > len(rows)
    assert not set(texts[split.fit] // 2) & set(texts[split.test] // 2)
