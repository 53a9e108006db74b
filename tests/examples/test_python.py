import re
import runpy
import subprocess
import sys

import pytest

import interp
from interp.engine.architecture import families
from tests.manual import MANUAL, ROOT
from tests.models import REAL, real_model

pytestmark = [pytest.mark.real, pytest.mark.example]
SHARED = {name: key for key, name in REAL.items()}
PAGES = [name for name, text in MANUAL.items() if "```python" in text and name not in ("README", "plug-ins")]
"""Those two have tests of their own."""


def examples(path):
    found = re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.filterwarnings("ignore:On held-out questions")  # so few test questions cannot show a lead, and it says so
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_the_manual_run(page, monkeypatch, tmp_path):
    load = interp.load
    real_model("gpt2"), real_model("pythia"), real_model("smollm2")  # before `load` is replaced

    def shared_or_loaded(name, **options):
        return real_model(SHARED[name]) if name in SHARED and not options else load(name, **options)

    monkeypatch.setattr(interp, "load", shared_or_loaded, False)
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
