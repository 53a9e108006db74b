import json
import re
from types import SimpleNamespace

import pytest

import interp
from interp.cli import main
from interp.inputs.tasks import TASKS
from tests.models import tiny_model, tiny_module


def words(prompt, corrupt=False):
    text, spans = (prompt.corrupt, prompt.corrupt_spans) if corrupt else (prompt.text, prompt.spans)
    return {name: text[start:end] for name, (start, end) in spans.items()}


@pytest.mark.parametrize("name", TASKS)
def test_prompts_line_up_under_the_raw_tokenizer(real, name):
    if name == "greater-than" and "Smol" in real.name:
        with pytest.raises(interp.InterpError, match=r"spells 1732 as \['1', '7', '3', '2'\]"):
            interp.task(real, name)
        return
    prompts = interp.task(real, name, n=24)
    assert len({prompt.text for prompt in prompts}) == 24
    for prompt, tokenized in zip(prompts, real.tokenize(prompts), strict=True):
        clean, corrupt = real.tokenizer([prompt.text, prompt.corrupt])["input_ids"]
        differing = {i for i, (ours, theirs) in enumerate(zip(clean, corrupt, strict=True)) if ours != theirs}
        assert differing
        assert differing <= {position for span in tokenized.spans.values() for position in span}
        assert tokenized.spans["END"] == [len(clean) - 1]
        options = [*prompt.answer, *prompt.contrast] if name == "greater-than" else [prompt.answer, prompt.contrast]
        assert {len(ids) for ids in real.tokenizer(options, add_special_tokens=False)["input_ids"]} == {1}


@pytest.mark.parametrize("name", TASKS)
def test_gpt2_does_the_task_and_corruption_undoes_it(gpt2, name):
    prompts = interp.task(gpt2, name, n=6, **({"language": "English"} if name == "ioi-languages" else {}))
    corrupted = [interp.Prompt(prompt.corrupt, prompt.answer, prompt.contrast) for prompt in prompts]
    clean, corrupt = (sum(p.logit_diff for p in gpt2.predict(given)) / 6 for given in (prompts, corrupted))
    assert clean > 1
    assert corrupt < clean - 1


def test_a_seed_fixes_the_prompts_and_n_only_extends_them(gpt2):
    assert interp.task(gpt2, "ioi", n=5, seed=1) == interp.task(gpt2, "ioi", n=9, seed=1)[:5]
    assert interp.task(gpt2, "ioi", n=5, seed=1) != interp.task(gpt2, "ioi", n=5, seed=-1)


def test_ioi_is_balanced_over_many_templates(gpt2):
    prompts = interp.task(gpt2, "ioi", n=200)
    abba = [prompt.spans["IO"] < prompt.spans["S1"] for prompt in prompts]
    assert (sum(abba), sum(abba[:100])) == (100, 50)
    assert 35 < sum(abba[::2]) < 65
    assert (
        len(
            {
                prompt.text[: min(prompt.spans["IO"], prompt.spans["S1"])[0]] + prompt.text.split()[-4]
                for prompt in prompts
            }
        )
        >= 15
    )
    for prompt, tokenized in zip(prompts, gpt2.tokenize(prompts), strict=True):
        named = words(prompt)
        assert (prompt.answer, prompt.contrast, named["S2"]) == (f" {named['IO']}", f" {named['S1']}", named["S1"])
        assert tokenized.spans["S1+1"] == [tokenized.spans["S1"][0] + 1]
    assert len({len(prompt) for prompt in gpt2.tokenize(interp.task(gpt2, "ioi", templates=1))}) == 1
    assert len({prompt.answer for prompt in interp.task(gpt2, "ioi", n=60, names=6)}) == 6


def test_each_ioi_corruption_changes_what_it_says(gpt2):
    sets = [interp.task(gpt2, "ioi", corruption=corruption) for corruption in ("abc", "flip", "subject")]
    for prompts in zip(*sets, strict=True):
        assert len({prompt.text for prompt in prompts}) == 1
        clean, (abc, flip, subject) = words(prompts[0]), (words(prompt, corrupt=True) for prompt in prompts)
        assert len({clean["IO"], clean["S1"], abc["IO"], abc["S1"], abc["S2"]}) == 5
        assert flip == clean | {"S2": clean["IO"]}
        assert subject | {"S2": clean["S2"]} == clean
        assert subject["S2"] not in (clean["IO"], clean["S1"])


def test_answers_follow_from_the_text(gpt2):
    for prompt in interp.task(gpt2, "greater-than", n=8):
        start = int(re.search(r"\d\d(\d\d)", prompt.text)[1])
        assert [int(year) for year in prompt.answer] == list(range(start + 1, 100))
        assert [int(year) for year in prompt.contrast] == list(range(start + 1))
    for prompt in interp.task(gpt2, "induction", length=6):
        for text, expected in ((prompt.text, prompt.answer), (prompt.corrupt, prompt.contrast)):
            listed = text.partition(":")[2].split()
            assert f" {listed[listed.index(listed[-1]) + 1]}" == expected
    assert sorted(prompt.answer for prompt in interp.task(gpt2, "pronouns", n=8)) == [" he"] * 4 + [" she"] * 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("oi", {}, "Did you mean 'ioi'"),
        ("ioi", {"n": 0}, "at least 1"),
        ("ioi", {"corruption": "swap"}, "ioi.corruption cannot be 'swap'"),
        ("ioi", {"templates": 99}, "between 1 and"),
        ("induction", {"lenght": 8}, "Did you mean 'length'"),
        ("facts", {"relation": "continent", "n": 500}, "ran out of different prompts .* after 72"),
    ],
)
def test_a_mistake_is_named(gpt2, name, options, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.task(gpt2, name, **options)


def test_a_model_that_cannot_take_a_task_is_told_why(gpt2):
    with pytest.raises(interp.InterpError, match="no tokenizer"):
        interp.task(tiny_model("gpt2"), "ioi")
    letters = SimpleNamespace(name="letters", vocabulary=SimpleNamespace(encode=list))
    with pytest.raises(interp.InterpError, match=r"5 names of one token, but .* leaves 0"):
        TASKS["ioi"]().prompts(letters)
    short = interp.load(tiny_module("gpt2", vocab_size=50257, max_position_embeddings=8), tokenizer=gpt2.tokenizer)
    with pytest.raises(interp.InterpError, match="context holds 8"):
        interp.task(short, "ioi")


def test_the_command_line_draws_and_lists_tasks(gpt2, monkeypatch, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        return ended.value.code, *capsys.readouterr()

    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: gpt2)
    settings = ["--set", "task.n=2", "--set", "task.seed=1", "--set", "task.corruption=flip"]
    _, out, _ = run("trace", "--task", "ioi", "--with", "attribution", *settings, "--json", "-")
    expected = interp.task(gpt2, "ioi", n=2, seed=1, corruption="flip")
    assert [prompt["corrupt"] for prompt in json.loads(out)["results"][0]["prompts"]] == [p.corrupt for p in expected]
    for arguments, message in [
        (["Hello", "--task", "ioi"], "Give one prompt"),
        (["Hello", "--set", "task.n=2"], "Add --task"),
        (["--task", "ioi", "--answer", " Mary"], "its own prompts"),
        (["--task", "ioi", "--set", "task.n=many"], "ioi.n cannot be 'many'"),
    ]:
        code, _, err = run("trace", *arguments)
        assert (code, message in err) == (2, True)
    monkeypatch.setattr("interp.analyzers.base.registry.analyzer_names", lambda: ["lens"])
    assert all(name in run("list")[1] for name in TASKS)
    assert ["corruption", "abc"] in [line.replace('"', "").split()[:2] for line in run("list", "ioi")[1].splitlines()]
