"""Runs each page's `interp` commands in order, on the models that they name, with small files and sizes."""

import os
from pathlib import Path

import pytest
import typer

from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.base.settings import defaults
from interp.cli import main, options
from interp.cli.app import app
from tests.examples import files
from tests.manual import MANUAL, commands
from tests.models import REAL, real_model

pytestmark = [pytest.mark.real, pytest.mark.example, pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")]
SHARED = {name: key for key, name in REAL.items()} | {"gpt2": "gpt2", "MODEL": "smollm2", "TARGET": "pythia"}
ONLY_PARSED = {"--ray": "another machine", "--workers": "tests/interop has Ray", "sae-features": "a published SAE"}
SMALLER = {
    "alignment": "permutations=19 untrained=false layers=false",
    "attention-profile": "steps=3 folds=2 permutations=1",
    "carry": "controls=2",
    "cast": "steps=5",
    "circuit-families": "task.n=12 permutations=9 members=1 correct=contrast",
    "commitment": "percentages=0,100 samples=2 first_samples=2 max_new_tokens=2",
    "contrast": "layers=10 strengths=1 test_windows=3",
    "dash-attention": "steps=2 chunk_size=16 sparsities=[0.5] layers=28,29",
    "dc-sae": "latents=32 k=4 steps=20 baselines=none",
    "dc-sae-steering": "passages=2 prompt_tokens=4 max_new_tokens=4",
    "diff": "controls=1 reset=false",
    "dial": "steps=2 film_rate=none test_pairs=2",
    "eap": "task.n=2 steps=1 verify=1",
    "faithfulness": "task.n=2 controls=2",
    "first-token": "max_new_tokens=3 folds=2 permutations=1",
    "gss": "sites=resid_post.10 ranks=1 strengths=1 held_out=0 background_tokens=3072 test_windows=4",
    "localisation": "min_facts=4 facts=4 donors=1",
    "path-patching": "site=z.10",
    "probe": "permutations=1",
    "scrubbing": "draws=2",
    "second-opinion": "task.n=2 controls=2 steps=1",
    "signal-edits": "top=1 controls=1",
    "tuned-lens": "layers=10 steps=2 test_windows=2",
}


def parsed(verb, arguments):
    """The analyzers that a command names, and its options."""
    given = typer.main.get_command(app).commands[verb].make_context(verb, list(arguments)).params
    return [given["name"]] if verb == "fit" else [*(given.get("analyzers") or ())], given


@pytest.mark.parametrize("page", [page for page in MANUAL if commands(page)])
def test_the_commands_of_a_page_run(page, tmp_path, monkeypatch, capsys):
    load = options.load_model

    def shared_or_loaded(name, arguments, **flags):
        return real_model(SHARED[name]) if name in SHARED else load(name, arguments, **flags)

    monkeypatch.setattr(options, "load_model", shared_or_loaded)
    monkeypatch.chdir(tmp_path)
    getattr(files, page.replace("-", "_"), lambda: None)()
    for verb, *arguments in commands(page):
        names, given = parsed(verb, arguments)
        if ONLY_PARSED.keys() & arguments:
            known = {key for name in names for key in defaults(find_analyzer(name))}
            assert {setting.partition("=")[0] for setting in given["settings"] or ()} <= known
            continue
        smaller = [word for name in names for setting in SMALLER.get(name, "").split() for word in ("--set", setting)]
        with pytest.raises(SystemExit) as ended:
            main([verb, *arguments, *smaller])
        printed = capsys.readouterr()
        assert not ended.value.code, f"interp {verb} {' '.join(arguments)}\n{printed.err}"
        assert printed.out.strip()
        for written in filter(None, map(given.get, ("out", "json", "html", "csv", "figure"))):
            assert os.listdir(written) if os.path.isdir(written) else Path(written).stat().st_size
