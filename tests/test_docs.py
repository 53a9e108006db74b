import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import interp
from interp.engine import families
from tests.models import REAL

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[1]
PAGES = ["engine", "acc", "lens-and-attribution", "patching", "edges", "tasks", "models", "interop", "corpora"]
PAGES += ["dc-sae", "alignment", "shadow-casting", "explorer", "signals", "circuit-families", "second-opinion"]


def examples(path):
    found = re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_the_manual_run(page, gpt2, monkeypatch, tmp_path):
    load = interp.load
    monkeypatch.setattr(interp, "load", lambda name: gpt2 if name == REAL["gpt2"] else load(name), False)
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


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
