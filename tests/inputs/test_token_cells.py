"""Token ids, masks, chats and lists of answers, from every kind of source."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp import Prompt
from tests.models import assert_near, tiny_model
from tests.plain_hooks import plain_sites


def saved(suffix, write):
    def save(rows, folder):
        write(rows, folder / f"rows.{suffix}")
        return folder / f"rows.{suffix}"

    return save


SOURCES = {
    "dicts": lambda rows, _: rows,
    "DataFrame": lambda rows, _: pd.DataFrame(rows),
    "Dataset": lambda rows, _: datasets.Dataset.from_list(rows),
    "torch Dataset": lambda rows, _: datasets.Dataset.from_list(rows).with_format("torch"),
    "DataFrame of arrays": lambda rows, _: datasets.Dataset.from_list(rows).to_pandas(),
    "csv": saved("csv", lambda rows, path: pd.DataFrame(rows).to_csv(path)),
    "xlsx": saved("xlsx", lambda rows, path: pd.DataFrame(rows).to_excel(path)),
    "jsonl": saved("jsonl", lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", lines=True)),
    "parquet": saved("parquet", lambda rows, path: pd.DataFrame(rows).to_parquet(path)),
}
TURNS = [{"role": "system", "content": 'Say "it\'s"'}, {"role": "user", "content": "Hi\nthere"}]
SHAPES = {
    "padded on either side": (
        [
            {"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]},
            {"input_ids": [0, 0, 7, 8], "attention_mask": [0, 1, 1, 1]},
        ],
        [Prompt([5, 6]), Prompt([0, 7, 8])],
    ),
    "ids alone": ([{"input_ids": [464, 3139, 286]}], [Prompt([464, 3139, 286])]),
    "a pair under one mask": (
        [{"text": [0, 5, 6], "corrupt": [0, 7, 6], "attention_mask": [0, 1, 1]}],
        [Prompt([5, 6], corrupt=[7, 6])],
    ),
    "EAP-IG": (
        [{"clean": "a", "corrupted": "b", "correct_idx": 47764, "incorrect_idx": 4}],
        [Prompt("a", 47764, 4, "b")],
    ),
    "ids as the only answer": ([{"text": "2+2=", "answer_token_id": [19, 604]}], [Prompt("2+2=", [19, 604])]),
    "digits as text": ([{"text": "2+2=", "answer": "4"}], [Prompt("2+2=", "4")]),
    "auto-circuit": (
        [{"clean": "a", "corrupt": "b", "answers": [" Mary"], "wrong_answers": [" John", " O'Neil"]}],
        [Prompt("a", [" Mary"], [" John", " O'Neil"], "b")],
    ),
    "messages": ([{"messages": TURNS}], [Prompt(TURNS)]),
    "ShareGPT": (
        [{"system": TURNS[0]["content"], "conversations": [{"from": "human", "value": "Hi\nthere"}]}],
        [Prompt(TURNS)],
    ),
    "text that starts like a list": (
        [{"messages": "[1, 2]", "answer": "["}, {"messages": "[{x}]", "answer": "[1"}],
        [Prompt("[1, 2]", "["), Prompt("[{x}]", "[1")],
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_shape_reads_alike_from_every_source(tmp_path, source):
    for name, (rows, expected) in SHAPES.items():
        assert interp.prompts(SOURCES[source](rows, tmp_path)) == expected, name


def test_whole_objects_as_libraries_save_them(tmp_path):
    rows, expected = SHAPES["auto-circuit"]
    (tmp_path / "a.json").write_text(json.dumps({"seq_labels": ["x"], "word_idxs": {"end": 0}, "prompts": rows}))
    assert interp.prompts(tmp_path / "a.json") == expected
    rows, expected = SHAPES["padded on either side"]
    encoding = pd.DataFrame(rows).to_dict("list")
    (tmp_path / "a.json").write_text(json.dumps(encoding))
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    for source in (tmp_path / "a.json", tmp_path / "a.csv", {k: torch.tensor(v) for k, v in encoding.items()}):
        assert interp.prompts(source) == expected
    assert interp.prompts([{name: list(np.array(cell)) for name, cell in row.items()} for row in rows]) == expected
    assert interp.prompts(pd.read_csv(tmp_path / "a.csv")) == expected


def test_each_column_has_its_own_mask_and_spans_follow_their_tokens():
    row = {"a_ids": [0, 0, 5, 6], "a_mask": [0, 0, 1, 1], "b_input_ids": [7, 6, 0], "b_attention_mask": [1, 1, 0]}
    assert interp.prompts([row | {"spans": {"last": [3, 4]}}], columns={"text": "a_ids", "corrupt": "b_input_ids"}) == [
        Prompt([5, 6], corrupt=[7, 6], spans={"last": (1, 2)})
    ]


def test_a_whole_number_is_a_token_id_and_gets_no_space(tmp_path):
    (tmp_path / "a.csv").write_text("text,gold_idx\nShe gave it to,47764\n")
    expected = [Prompt("She gave it to", 47764)]
    assert interp.prompts(tmp_path / "a.csv", columns={"answer": "gold_idx"}, add_spaces=True) == expected
    assert interp.prompts([{"text": "She gave it to", "answer": np.int64(47764)}], add_spaces=True) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": [464, 3139]}, {"text": [286]}], "holds lists of numbers"),
        ([{"input_ids": np.arange(2000)}], "NumPy shortens"),
        ([{"text": "a", "answers": np.array([" b", " c"])}], "neither JSON nor a Python value"),
        ([{"input_ids": [5, 6], "answer": 47764}], "could be a token id or the number"),
        ([{"input_ids": [5, 6, 9, 9]}, {"input_ids": [5, 6, 7, 8]}], "line 2: these ids look padded with token 9"),
        ([{"input_ids": [5, 6, 7], "attention_mask": [1, 0]}], "2 entries"),
        ([{"input_ids": [5], "attention_mask": [0]}], "with a one in it"),
        ([{"input_ids": [5, 0], "corrupt": [5, 6], "attention_mask": [1, 0]}], "does not fit 'corrupt'"),
        ([{"conversations": [{"from": "narrator", "value": "a"}]}], "the speaker 'narrator'"),
        ([{"input_ids": "[5, 6, 7"}], "should hold whole numbers"),
        ([{"input_ids": [5, 6], "token_type_ids": [0, 1]}], "marks a second segment"),
        ([{"text": "a", "answer_id": 3}], "--column answer=answer_id"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(tmp_path, rows, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.prompts(SOURCES["csv"](rows, tmp_path))


def test_a_padded_table_is_captured_without_its_padding(tmp_path):
    model, (rows, _) = tiny_model("gpt2"), SHAPES["padded on either side"]
    store = interp.capture(model, SOURCES["csv"](rows, tmp_path), "resid_post.1", at=-1, out=tmp_path / "acts")
    for index, ids in enumerate([[5, 6], [0, 7, 8]]):
        assert_near(store[index]["resid_post.1"], plain_sites(model.module, ids)["resid_post.1"][0, -1])
    assert interp.Data(store).inputs() == interp.Data(rows).inputs() == [[5, 6], [0, 7, 8]]


def test_ids_are_scored_as_ids_and_shown_decoded(gpt2):
    text, (paris, rome) = "The capital of France is", gpt2.tokenizer(" Paris Rome")["input_ids"]
    result = interp.trace(gpt2, pd.DataFrame([{"clean": text, "correct_idx": paris, "incorrect_idx": rome}]), "lens")
    assert repr(result) == repr(interp.trace(gpt2, Prompt(text, " Paris", " Rome"), "lens"))


def test_a_sound_takes_its_rate_from_the_column_beside_it():
    (prompt,) = interp.prompts([{"audio": np.zeros(8), "sampling_rate": 8000}])
    assert prompt.text.rate == 8000
