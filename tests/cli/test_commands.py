import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import interp
from interp.cli import main
from tests.models import IOI, SHORT, tiny_module

MARY = [IOI, "--answer", " Mary", "--contrast", " John"]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def trace(run, gpt2, monkeypatch):
    """`interp trace` on the GPT-2 that is loaded already."""
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: gpt2)
    return lambda *arguments: run("trace", *arguments)


@pytest.mark.parametrize(
    "code",
    [
        "import interp",
        "from interp.cli import main; main(['--help'])",
        "from interp.cli import main; main(['trace', '--help'])",
    ],
)
def test_importing_and_help_do_not_import_torch(code):
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "interp.errors" in imported
    assert not imported & {"torch", "transformers", "numpy", "pandas"}


@pytest.mark.real
def test_the_terminal_shows_a_short_summary_in_the_prompts_tokens(run):
    code, out, _ = run("trace", *MARY, "--model", "openai-community/gpt2", "--device", "cpu")
    assert code == 0
    assert 'Predicts " Mary" 44.6%' in out
    assert "head 9.9 to[13]→Mary[1]" in out
    assert "head 4.11 went[4]→John[3]" in out  # the previous-token head behind an induction head
    assert len(out.splitlines()) < 75


@pytest.mark.real
def test_a_prompt_without_a_contrast_gets_a_graph_on_one_screen(trace):
    code, out, _ = trace(SHORT)
    assert (code, out.split()[0]) == (0, "graph")
    assert all(part in out for part in ("Zeroing the top 30 neurons", "Predicts", SHORT, "main paths"))
    assert len(out.splitlines()) <= 30
    assert trace(SHORT, "--set", "head=9.8")[1].startswith("acc")


def test_json_alone_has_the_documented_shape(trace):
    code, out, _ = trace(*MARY, "--with", "acc", "--with", "lens", "--json", "-")
    document = json.loads(out)
    assert (code, document["format"]) == (0, 1)
    assert [result["analyzer"] for result in document["results"]] == ["acc", "lens"]
    (circuit,) = document["results"][0]["circuits"]
    assert len(circuit["token_ids"]) == 14
    assert all(node.keys() == {"layer", "kind", "head", "dest", "src", "attention"} for node in circuit["nodes"])
    assert all(edge.keys() >= {"upstream", "downstream", "side", "weight", "channels"} for edge in circuit["edges"])
    assert {edge["side"] for edge in circuit["edges"]} == {"dest", "src"}


def test_a_file_of_prompts_gives_files_that_reopen(trace, tmp_path):
    (tmp_path / "in.csv").write_text(f'text,answer,contrast\n"{IOI}", Mary, John\n{SHORT}, Paris, Rome\n')
    settings = ["--set", "acc.threshold=0.4", "--set", "seed=3", "--set", "fold-value-biases=False"]
    outputs = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
    code, out, _ = trace(
        "--prompts", tmp_path / "in.csv", "--with", "acc", "--with", "attribution", *settings, *outputs
    )
    acc, attribution = interp.open(tmp_path / "out.json")
    assert (code, acc.settings["threshold"], attribution.settings) == (0, 0.4, {"fold_value_biases": False, "seed": 3})
    assert [circuit["seeding"] for circuit in acc["circuits"]] == ["linear", "linear"]
    assert "1 of 2 prompts" in out
    assert "use --prompts" in trace(tmp_path / "in.csv")[2]
    assert "<svg" in (tmp_path / "out.html").read_text()


def test_finished_results_are_kept_when_a_later_analyzer_refuses(trace, tmp_path):
    arguments = [IOI, "--answer", " Marybeth", "--score", "sequence", "--with", "lens", "--with", "acc"]
    assert trace(*arguments, "--json", tmp_path / "out.json")[0] == 2
    assert interp.open(tmp_path / "out.json").analyzer == "lens"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one prompt"),
        ([""], "empty"),
        (["pairs.csv"], "use --prompts"),
        ([IOI, "--answer", "Mary"], "Write ' Mary'"),
        ([IOI, "--answer", " Marybeth"], "--score first"),
        ([IOI, "--contrast", " John"], "needs an answer"),
        ([IOI, "--with", "lense"], "Did you mean 'lens'"),
        ([IOI, "--with", "./absent"], "Cannot open"),
        ([IOI, "--set", "tau=high"], "acc.tau cannot be 'high'"),
        ([IOI, "--with", "acc", "--set", "tua=0.5"], "Did you mean 'tau'"),
        ([IOI, "--set", "lens.last=2"], "Add --with lens"),
        ([IOI, "--set", "tau"], "KEY=VALUE"),
        ([IOI, "--json", "."], "is a folder"),
        ([IOI, "--chat"], "chat template"),
        (["--prompts", "absent.csv"], "Cannot read absent.csv"),
        (["--prompts", "a.jsonl", "--json", "a.jsonl"], "different files"),
    ],
    ids=range(16),
)
def test_a_mistake_exits_2_with_one_line(trace, arguments, message):
    code, out, err = trace(*arguments)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_check_lists_sites_and_checks(run, tmp_path):
    tiny_module("gpt_neox").save_pretrained(tmp_path)
    code, out, _ = run("check", tmp_path, "--set", "model.attn_implementation=eager")
    assert (code, out.count("passed")) == (0, 4)
    assert "Inferred from one pass" in out
    assert "4 heads of width 8" in out
    assert "pattern.L" in out
    assert "No resid_mid" in out
    assert re.search(r"edges +yes", out)


def test_check_tabulates_families_as_the_manual_shows_them(run, tmp_path):
    def verdicts(table):
        rows = (line.strip("| ").split(" | ") for line in table.splitlines() if line.count("|") > 9)
        return {re.sub(r"\*| \(.*", "", name): own for names, *own in rows for name in names.split(", ")}

    tiny_module("granite").save_pretrained(tmp_path)
    code, out, _ = run("check", "--families", tmp_path)
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    assert code == 0
    assert verdicts(out).items() <= verdicts(manual).items()
    assert f"**granite** ({tmp_path.name})" in out


def test_check_fails_for_a_model_that_is_not_what_its_family_says(run, tmp_path):
    tiny_module("granite").save_pretrained(tmp_path)
    assert run("check", tmp_path)[0] == 0
    code, out, _ = run("check", tmp_path, "--set", "model.family=llama")
    assert code == 1
    assert "FAILED" in out


def test_a_spreadsheet_without_leading_spaces_leads_to_a_figure(trace, tmp_path):
    (tmp_path / "in.csv").write_text("Prompt;Correct;Wrong;Corrupted\nThe keys;are;is;The key\n")
    arguments = ["--prompts", tmp_path / "in.csv", "--with", "path-patching", "--set", "site=z.11"]
    assert "--add-spaces" in trace(*arguments)[2]
    assert "--figure" in trace(*arguments, "--html", tmp_path / "out.png")[2]
    assert trace(*arguments, "--add-spaces", "--figure", tmp_path / "out.pdf", "--json", tmp_path / "out.json")[0] == 0
    (prompt,) = interp.open(tmp_path / "out.json").prompts
    assert (prompt["answer"], prompt["contrast"]) == (" are", " is")
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
