import pytest

import interp
from interp.inputs.fact_files import Fact, read_facts

PERU = Fact("People in Peru speak", " Spanish", spans={"subject": (10, 14)}, relation="P37")


@pytest.mark.parametrize(
    "content",
    [
        '{"relation":"P37","template":"People in {} speak","subject":"Peru","answer":"Spanish","stratum":null}',
        '[{\n "template": "People in {} speak",\n "subject": "Peru",\n "answer": " Spanish", "relation": "P37"}]',
        "\ufeffSubject;Template;Answer;Relation;false_answer\r\nPeru;People in {} speak ;Spanish;P37;Thai\r\n",
    ],
)
def test_a_fact_reads_alike_however_it_was_saved(tmp_path, content):
    path = tmp_path / ("facts.json" if content[0] in "[{" else "facts.csv")
    path.write_text(content, encoding="utf-8", newline="")
    assert interp.prompts(path) == [PERU]


def test_a_file_of_prompts_is_not_taken_for_facts():
    assert interp.prompts([{"text": "a", "template": "b", "subject": "c"}]) == [interp.Prompt("a")]
    with pytest.raises(interp.InterpError, match="no column 'text'"):
        interp.prompts([{"words": "a", "template": "b"}])


@pytest.mark.parametrize(
    ("row", "message"),
    [("People speak,Peru,Spanish", "must hold {} once"), ("People in {} speak, ,Spanish", "'subject' is missing")],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "facts.csv").write_text(f"template,subject,answer\n{row}\n")
    with pytest.raises(interp.InterpError, match=f"line 2: .*{message}"):
        read_facts(tmp_path / "facts.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("template, subject, answer\nPeople in {} speak, Peru, Spanish", "a space after every ','"),
        ("template,subject,answer\n,Peru,Spanish", "'template' is missing or empty"),
        ("template,subject,answer", "has no rows"),
        ("image,answer\ncat.png", "1 cell, but the header has 2"),
    ],
)
def test_a_bad_first_row_is_not_blamed_on_a_missing_text(tmp_path, content, message):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(interp.InterpError, match=message):
        interp.prompts(tmp_path / "rows.csv")


def test_an_answer_that_is_also_a_columns_name_is_no_header(tmp_path):
    (tmp_path / "facts.csv").write_text("template,subject,answer\nA {} passes,judge,sentence\nA {} reads,monk,text\n")
    assert [fact.text for fact in interp.prompts(tmp_path / "facts.csv")] == ["A judge passes", "A monk reads"]


def test_a_whole_prompt_wins_over_a_template_and_a_fact_keeps_its_counterparts():
    row = {
        "template": "{} is in",
        "subject": "Peru",
        "answer": " America",
        "contrast": " Asia",
        "corrupt": "Iran is in",
    }
    (fact,), (prompt,) = interp.prompts([row]), interp.prompts([row | {"sentence": "Well, Peru is in"}])
    assert (fact.text, prompt.text) == ("Peru is in", "Well, Peru is in")
    assert (fact.contrast, fact.corrupt) == (prompt.contrast, prompt.corrupt) == (" Asia", "Iran is in")


@pytest.mark.parametrize(
    ("answer", "contrast"), [("correct", "wrong"), ("answers", "contrasts"), ("target", "incorrect")]
)
def test_facts_and_prompts_know_the_same_names_for_their_columns(answer, contrast):
    scored = {answer: " America", contrast: " Asia"}
    for row in ({"template": "{} is in", "subject": "Peru"}, {"text": "Peru is in"}):
        (read,) = interp.prompts([row | scored])
        assert (read.text, read.answer, read.contrast) == ("Peru is in", " America", " Asia")
