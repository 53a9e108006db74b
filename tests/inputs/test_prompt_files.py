import json
import re

import pandas as pd
import pytest
from PIL import Image

import interp
from interp import Prompt

CSV = 'text,answer,contrast,corrupt\n"Zoë left, then Ann spoke to", Zoë, Ann,"Sue left, then Tom spoke to"\nNA,007,,\n'
EXPECTED = [Prompt("Zoë left, then Ann spoke to", " Zoë", " Ann", "Sue left, then Tom spoke to"), Prompt("NA", "007")]
RECORDS = [
    {
        "text": "Zoë left, then Ann spoke to",
        "answer": " Zoë",
        "contrast": " Ann",
        "corrupt": "Sue left, then Tom spoke to",
    },
    {"text": "NA", "answer": "007", "contrast": None},
]
SEMICOLONS = (
    "text;answer;contrast;corrupt\nZoë left, then Ann spoke to; Zoë; Ann;Sue left, then Tom spoke to\nNA;007;;\n"
)


def read(tmp_path, content, name="prompts.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return interp.prompts(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("text,answer", " Prompt ,ANSWER"),
        "My prompts,,,\n\n" + CSV + ",,,\n\n",
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        pd.DataFrame(RECORDS).assign(notes="kept out").to_csv(),
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize("name", ["p.json", "P.JSONL"])
def test_json_is_an_array_or_lines_under_either_suffix(tmp_path, name):
    for content in ("".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS), json.dumps(RECORDS, indent=2)):
        assert read(tmp_path, content, name) == EXPECTED


def test_windows_1252_is_read_and_mentioned(tmp_path):
    with pytest.warns(interp.InterpWarning, match="Windows-1252.*'Zoë'"):
        assert read(tmp_path, CSV.encode("cp1252")) == EXPECTED


@pytest.mark.parametrize(("text", "name"), [("a\u00a0b", "no-break space"), ("Zoe\u0308", "not NFC")])
def test_text_that_only_looks_ordinary_is_kept_and_mentioned(tmp_path, text, name):
    with pytest.warns(interp.InterpWarning, match=f"line 2 has .*{name}"):
        assert read(tmp_path, f"text,corrupt_answer\n{text},x\n") == [Prompt(text)]


def test_a_file_of_facts_gives_prompts_with_their_subjects(tmp_path):
    (fact,) = read(tmp_path, "template,subject,answer\nThe capital of {} is,France,Paris\n")
    assert (fact.text, fact.answer, fact.spans) == ("The capital of France is", " Paris", {"subject": (15, 21)})


def test_tables_in_memory_read_the_same():
    assert interp.prompts(RECORDS) == interp.prompts(pd.DataFrame(RECORDS)) == EXPECTED


def test_json_lines_hold_alternatives_spans_and_chats(tmp_path):
    record = {"text": [{"role": "user", "content": "Hi"}], "answer": ["Hello", "Hi"], "spans": {"all": [0, 2]}}
    assert read(tmp_path, json.dumps(record), "p.jsonl") == [
        Prompt(record["text"], ["Hello", "Hi"], spans={"all": (0, 2)})
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column 'text'"),
        ("text,answer\n", "no rows"),
        ("Hello, world\n", "no column 'text'"),
        ("text,anwser\nHi, there\n", "Did you mean 'answer'"),
        ("text,answer,Answer\nHi, a, b\n", "appears twice"),
        ("text,answer\nfine, yes\nWell, John gave it to, Mary\n", "line 3: 3 cells"),
        ("text,answer,contrast\nWell, John\n", "line 2: 2 cells"),
        ('text,answer\n"Hello, there\nmore, rows\n', "line 2: a quote is not closed"),
        ("text,answer\n, Mary\n", "line 2: 'text' is missing"),
        ("text, corrupt\nOne, Two\n", "unclear which spaces"),
        ('{"text": "a"}\n{"text": "40 + 2 =", "answer": 42}\n', "line 2: the answer 42 could be a token id"),
        ('{"text": "a"}\n{"text": \'b\'}\n', "line 2: not valid JSON"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        (b"PK\x03\x04\x14\x00", "binary"),
        ("text\né\n".encode() + b"\xe9", "Save it as UTF-8"),
    ],
    ids=range(15),
)
def test_what_is_unclear_gets_the_file_the_line_and_the_cause(tmp_path, content, message):
    name = "prompts.jsonl" if content[:1] == "{" else "prompts.csv"
    with pytest.raises(interp.InterpError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


def test_pictures_keep_their_classes_and_counterparts(tmp_path):
    for name in ("cat.png", "dog.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "pairs.csv").write_text("image,answer,contrast,corrupt\ncat.png,tabby,pug,dog.png\n")
    assert interp.prompts(tmp_path / "pairs.csv") == [
        Prompt(tmp_path / "cat.png", "tabby", "pug", tmp_path / "dog.png")
    ]


def test_columns_that_suggest_a_missing_field_are_pointed_out_with_the_remedy():
    row = {"Sentence": "The keys", "Corrupted sentence": "The key", "Correct verb": " are", "Wrong verb": " is"}
    remedy = {"corrupt": "Corrupted sentence", "answer": "Correct verb", "contrast": "Wrong verb"}
    with pytest.warns(interp.InterpWarning, match=re.escape(f"columns={remedy}")):
        assert interp.prompts([row]) == [Prompt("The keys")]
    compounds = dict(
        zip(("clean_prompt", "corrupted_prompt", "correct_answer", "wrong_answer"), row.values(), strict=True)
    )
    expected = [Prompt("The keys", " are", " is", "The key")]
    assert interp.prompts([row], columns=remedy) == interp.prompts([compounds | {"answer length": 1}]) == expected
