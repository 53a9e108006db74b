import csv
import datetime
import hashlib
import json

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import interp
from interp.analyzers.base.data import Data
from tests.models import assert_near, tiny_model, tiny_module
from tests.store.corpus import CORPUS, SITES, SMALL, contents


def by_hand(module, ids, layer=1):
    with torch.no_grad():
        return module(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer + 1][0]


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return interp.capture(model, CORPUS, SITES, out=tmp_path_factory.mktemp("store"), **SMALL)


def test_each_row_holds_what_the_model_gives_for_it_alone(tiny, tmp_path):
    store = interp.capture(tiny, iter(CORPUS), SITES, out=tmp_path, **SMALL)
    assert len(store) == len(CORPUS)
    for i, row in enumerate(CORPUS):
        assert_near(store[i]["resid_post.1"], by_hand(tiny.module, row["text"]))
        assert store[i]["z.0"].shape == (len(row["text"]), 4, 8)
        assert store.token_ids(i) == row["text"]
    assert store.rows.to_dict("records") == CORPUS


@pytest.mark.parametrize(
    ("options", "keep"),
    [
        ({"at": -1}, lambda acts: acts[-1]),
        ({"at": [0, -1]}, lambda acts: acts[[0, -1]]),
        ({"at": ["start"]}, lambda acts: acts[:2]),
        ({"pool": "mean"}, lambda acts: acts.mean(0)),
        ({"pool": "model"}, lambda acts: acts[-1]),
        ({"pool": "mean", "at": "start"}, lambda acts: acts[:2].mean(0)),
        ({"store_dtype": torch.bfloat16}, lambda acts: acts.bfloat16()),
    ],
)
def test_positions_pooling_and_dtype_are_chosen(model, tmp_path, options, keep):
    rows = [row | {"spans": {"start": [0, 2]}} for row in CORPUS]
    store = interp.capture(model, rows, "blocks.1.hook_resid_post", out=tmp_path, **SMALL, **options)
    for row, kept in zip(CORPUS, store, strict=True):
        expected = keep(by_hand(model.module, row["text"]))
        assert kept["resid_post.-2"].dtype == expected.dtype
        assert store.pooled == (expected.ndim == 1)
        assert store.pool != "model"
        assert_near(kept["resid_post.1"], expected, 1e-2 if "store_dtype" in options else 1e-4)


def test_a_module_that_shares_a_sites_name_is_not_taken_for_that_site(tmp_path):
    module = tiny_module("gpt2")
    module.embed = torch.nn.Tanh()
    module.transformer.h[0].register_forward_pre_hook(lambda _, given: module.embed(given[0]) is None or None)
    store = interp.capture(module, [{"text": [1, 2]}], "module:embed", out=tmp_path)
    assert_near(store[0]["module:embed"], by_hand(module, [1, 2], layer=-1).tanh())


def test_the_files_can_be_read_and_checked_without_interp(store):
    manifest = json.loads((store.path / "manifest.json").read_text())
    files = contents(store.path)
    assert (manifest["format"], set(files)) == (1, {"manifest.json", *manifest["files"]})
    for name, receipt in manifest["files"].items():
        assert receipt == {"bytes": len(files[name]), "sha256": hashlib.sha256(files[name]).hexdigest()}
    index = pd.read_parquet(store.path / "index.parquet")
    assert list(map(list, index["_token_ids"])) == [row["text"] for row in CORPUS]
    shard = load_file(store.path / "shard-00001.safetensors")
    start, end = shard["z.0:offsets"][:2]
    assert torch.equal(shard["z.0"][start:end], store[manifest["shard_rows"][0]]["z.0"])


def test_a_rows_own_columns_keep_their_values(model, tmp_path):
    values = {
        "code": ["007", "NA", None],
        "count": [2**60 + 1, None, 3],
        "mixed": [1, "1", True],
        "nested": [{"a": [1]}, [], None],
        "broken": ["\ud83d", "a", "b"],
    }
    data = {"text": [[1], [2], [3]], "day": [datetime.date(2024, 1, 2)] * 3, "_row": [7, 8, 9], **values}
    rows = interp.capture(model, data, "embed", out=tmp_path, shard_tokens=1).rows
    found = rows.astype(object).where(rows.notna(), None).to_dict("list")
    assert found == values | {"text": data["text"], "day": ["2024-01-02"] * 3, "_row_2": [7, 8, 9]}


@pytest.mark.parametrize(("skip", "mix"), [(0, 32), (1, 2)])
def test_token_batches_hold_each_position_once_in_a_seeded_order(store, skip, mix):
    def drawn(seed):
        return list(store.token_batches("resid_post.1", 50, seed=seed, skip=skip, mix=mix))

    expected = torch.cat([row["resid_post.1"][skip:] for row in store])
    assert {len(batch) for batch in drawn(0)[:-1]} == {50}
    assert sorted(torch.cat(drawn(0)).tolist()) == sorted(expected.tolist())
    assert torch.equal(torch.cat(drawn(0)), torch.cat(drawn(0)))
    assert not torch.equal(drawn(0)[0], drawn(1)[0])
    rows = torch.tensor([i for i, row in enumerate(CORPUS) for _ in row["text"][skip:]])
    assert len({int(rows[(expected - vector).norm(dim=1).argmin()]) for vector in drawn(0)[0]}) > 8


def test_what_is_read_is_a_copy(store):
    before = store[-1]["z.0"].clone()
    store[-1]["z.0"].zero_()
    store.read("z.0").zero_()
    assert torch.equal(store[len(store) - 1]["z.0"], before)


def test_a_missing_row_or_site_is_named(store):
    with pytest.raises(IndexError, match="no row 40"):
        store[40]
    with pytest.raises(interp.InterpError, match=r"no 'resid_post.2'.*It has: "):
        store[0]["resid_post.2"]
    with pytest.raises(interp.InterpError, match="by row and then by site"):
        store["z.0"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1] * 65], {}, "row 40: .* 65 tokens, but this model's context holds 64"),
        ([[1]], {"at": 1}, "row 40: Position 1 is out of range"),
        ([[1, 500]], {}, "row 40: Token id 500"),
        ([], {"sites": "pattern.0"}, "key axis"),
        ([], {"store_dtype": "int8"}, "dtype is one of"),
        ([], {"max_tokens": 100}, "context holds 64"),
    ],
)
def test_a_bad_row_or_setting_is_refused_before_anything_is_written(model, tmp_path, rows, options, message):
    data = [*CORPUS, *({"text": ids} for ids in rows)]
    with pytest.raises(interp.InterpError, match=message):
        interp.capture(model, data, **{"sites": SITES, "out": tmp_path / "acts"} | options)
    assert not list(tmp_path.iterdir())


def test_a_value_too_large_for_the_dtype_is_not_stored_as_infinity(tmp_path):
    module = tiny_module("gpt2")
    module.transformer.wte.weight.data[3, 0] = -1e5
    data = {"text": [[1, 2], [4, 3]]}
    with pytest.raises(interp.InterpError, match=r"'embed' reaches 1e\+05 for row 1 .* float16 ends at 65504"):
        interp.capture(module, data, "embed", out=tmp_path, store_dtype="float16")


def test_long_rows_are_cut_on_request_and_each_part_keeps_the_bos(gpt2, tmp_path):
    model, text = interp.load(gpt2.module, bos=True), "One two three four five six seven"
    ids, options = gpt2.tokenizer(text)["input_ids"], {"max_tokens": 4}
    store = interp.capture(model, ["Hi", text], "resid_post.0", out=tmp_path / "a", too_long="windows", **options)
    assert [store.token_ids(i) for i in (1, 2, 3)] == [[50256, *ids[start : start + 3]] for start in (0, 3, 6)]
    assert store.rows.to_dict("list") == {
        "text": ["Hi", "One two three", " four five six", " seven"],
        "_row": [0, 1, 1, 1],
        "_start": [0, 0, 3, 6],
    }
    assert Data(store).windows_of == [0, 1, 1, 1]
    assert_near(store[2]["resid_post.0"], by_hand(gpt2.module, store.token_ids(2), 0))
    store = interp.capture(model, ["Hi", text], "resid_post.0", out=tmp_path / "b", too_long="truncate", **options)
    assert (len(store), store.token_ids(1)) == (2, [50256, *ids[:3]])
    assert "1 of the data's were truncated" in repr(store)


def test_a_users_text_stays_text_in_the_notebook_and_the_spreadsheet(model, tmp_path):
    data = [{"text": [1], "<b>": "<script>x</script>", "=A1": "=1+1\x1b[2J", "number": -2}]
    store = interp.capture(model, data, "embed", out=tmp_path / "acts\x1b[2J")
    assert "&lt;script&gt;" in store._repr_html_()
    assert "\x1b" not in repr(store) + store._repr_html_()
    with store.to_csv(tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["text", "<b>", "'=A1", "number"],
            ["[1]", "<script>x</script>", "'=1+1\x1b[2J", "-2"],
        ]
