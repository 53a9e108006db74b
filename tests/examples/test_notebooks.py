"""Executes each notebook in a fresh kernel and an empty folder, with smaller sizes than it has for a reader."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = [pytest.mark.real, pytest.mark.example]
NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
SIZES = {
    "1-first-steps": {"PROMPTS": 4},
    "2-ioi-circuit": {"PROMPTS": 8, "CONTROLS": 2},
    "3-probe-trajectories": {"FACTS": 80},
    "4-steering": {"BACKGROUND_TOKENS": 3072, "TEST_WINDOWS": 4, "NEUTRAL_CHARACTERS": 600, "STEPS": 3},
    "5-dc-sae": {"WORKS": 12, "STEPS": 40},
    "6-alignment": {"FACTS": 120, "PERMUTATIONS": 19},
    "7-dash-attention": {"TOKENS": 320},
    "11-negation-neglect": {"PEOPLE": 8, "EPOCHS": 1},
    "8-writing-an-analyzer": {},
    "9-monday-then-tuesday": {"CONTROLS": 2},
    "10-tracing-a-fact": {"STEPS": 2, "TEXTS": 1, "LAYERS": [10]},
}


def reduced(path):
    notebook, sizes = nbformat.read(path, 4), SIZES[path.stem]
    cells = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    assert {name for cell in cells for name in re.findall(r"^(\w+) =", cell.source, re.MULTILINE)} == sizes.keys()
    for cell in cells:
        cell.source = "\n".join(f"{name} = {value}" for name, value in sizes.items())
    return notebook


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom_and_draws_a_picture(path, tmp_path):
    notebook = reduced(path)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Commit it without its outputs."
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown) or re.search(r'<svg|<img|<table class="heat ', pages)
