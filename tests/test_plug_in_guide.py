"""Builds and installs the package of docs/plug-ins.md from that page's own code blocks."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import interp
from interp.analyzers.conformance import sample_model
from interp.cli import main

GUIDE = (Path(__file__).parents[1] / "docs" / "plug-ins.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    source, target = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    names = ["lookback.py", "test_lookback.py", "pyproject.toml"]
    for name, code in zip(names, blocks("python") + blocks("toml"), strict=True):
        (source / name).write_text(code, encoding="utf-8")
    offline = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, source], check=True)
    monkeypatch.syspath_prepend(target)
    monkeypatch.chdir(tmp_path)
    yield source
    sys.modules.pop("lookback", None)


def test_the_guides_package_installs_and_works_everywhere(installed, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", list(arguments))
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code
        return capsys.readouterr().out

    model = sample_model()
    model.module.save_pretrained("tiny")
    model.tokenizer.save_pretrained("tiny")
    _, listing, tracing = map(shlex.split, blocks("console")[0].splitlines())
    assert re.search(r"lookback .* How much each head attends", command(*listing))
    assert ", and even attention 0." in command(*tracing, "--model", "tiny", "--json", "out.json")
    assert '<table class="heat ' in Path("lookback.html").read_text(encoding="utf-8")

    saved = interp.open("out.json")
    assert type(saved).__name__ == "LookbackResult"
    model.module.set_attn_implementation("eager")
    ids = saved.prompts[0]["token_ids"]
    patterns = torch.cat(model.module(torch.tensor([ids]), output_attentions=True).attentions)
    expected = sum(patterns[:, :, query, query - 1] for query in range(1, len(ids))) / (len(ids) - 1)
    torch.testing.assert_close(torch.tensor(saved["attention"]), expected)

    runpy.run_path(str(installed / "test_lookback.py"))["test_lookback_conforms"]()
