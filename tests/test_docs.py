import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import interp
from interp.analyzers.registry import find_analyzer
from interp.analyzers.settings import defaults
from interp.cli.app import app
from interp.engine import families
from tests.models import REAL, real_model

pytestmark = pytest.mark.real
SHARED = {name: key for key, name in REAL.items()}
ROOT = Path(__file__).parents[1]
MANUAL = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES = [name for name, text in MANUAL.items() if "```python" in text and name not in ("README", "plug-ins")]
"""Those two have tests of their own."""


def examples(path):
    found = re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_the_manual_run(page, monkeypatch, tmp_path):
    load = interp.load
    real_model("gpt2"), real_model("pythia"), real_model("smollm2")  # before `load` is replaced
    monkeypatch.setattr(interp, "load", lambda name: real_model(SHARED[name]) if name in SHARED else load(name), False)
    monkeypatch.setattr(families, "_registered", {})
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # nnsight reads its caller's source, which Python caches by path
    script.write_text(examples(f"docs/{page}.md"), encoding="utf-8")
    runpy.run_path(str(script))


def test_the_readme_example_gives_the_same_numbers_however_it_is_run(tmp_path, capsys, monkeypatch):
    code = examples("README.md")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    expected = capsys.readouterr().out
    assert "head 9.9" in expected
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    for arguments, given in ((["example.py"], None), (["-c", code], None), (["-"], code)):
        done = subprocess.run(
            [sys.executable, "-X", "utf8", *arguments], input=given, capture_output=True, encoding="utf-8", check=True
        )
        assert done.stdout == expected


def test_the_commands_of_the_manual_parse_and_name_settings_that_exist():
    """Most read a file of the user's, and so cannot be run."""
    text = "\n".join(text for name, text in MANUAL.items() if name != "plug-ins").replace("\\\n", " ")
    lines = re.findall(r"^    (?:\.venv/bin/)?interp (\w.*)", text, re.MULTILINE)
    assert len(lines) > 30
    for verb, *arguments in (shlex.split(line, comments=True) for line in lines):
        given = typer.main.get_command(app).commands[verb].make_context(verb, arguments).params
        names = [given["name"]] if verb == "fit" else given.get("analyzers") or ["acc"]
        if verb in ("fit", "trace") and not any("/" in name for name in names):
            known = {key for name in names for key in defaults(find_analyzer(name))}
            keys = (setting.partition("=")[0] for setting in given["settings"] or ())
            assert {key.rpartition(".")[2] for key in keys if not key.startswith(("task.", "model."))} <= known


def test_links_lead_to_a_file_and_to_a_heading_in_it():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
