"""Slips that a new user makes, and how a notebook shows errors and progress."""

import re

import nbclient
import nbformat
import pytest

import interp
from interp.analyzers.conformance import sample_model, sample_prompts

SLIPS = {
    "order is interp.trace": [
        lambda m, p: interp.trace(m, "lens"),
        lambda m, p: interp.trace(p, m, "lens"),
        lambda m, p: interp.trace(m, "lens", p),
    ],
    "order is interp.fit": [lambda m, p: interp.fit(m, "probe", p)],
    r"interp.Prompt\(text, answer=": [lambda m, p: interp.trace(m, "The keys", "lens", answer=" are")],
    r"interp.prompts\(source, add_spaces=": [lambda m, p: interp.trace(m, p, "lens", add_spaces=True)],
    "use interp.prompts": [lambda m, p: m.predict("agree.csv")],
    "'activation-patching' or": [lambda m, p: interp.trace(m, p, "patching")],
    "heads=": [lambda m, p: interp.Ablate("z.1", 2)],
    "interp.open": [lambda m, p: interp.load(__file__)],
}
PROGRESS = """
import time
from interp import progress
progress._QUIET_SECONDS = 0.01
with progress.progress_bar(100, "work", "step") as bar:
    for _ in range(2):
        time.sleep(0.6)
        bar.update(6)
"""


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_met_with_its_remedy(message):
    for slip in SLIPS[message]:
        with pytest.raises(interp.InterpError, match=message):
            slip(sample_model(), sample_prompts())


def test_a_notebook_shows_a_short_error_and_a_progress_line_that_leaves_nothing():
    cells = [PROGRESS, "from interp.errors import *\nwith located('row 3'):\n    raise InterpError('It is empty.')"]
    notebook, shown = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), []

    class Recording(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"].endswith("display_data"):
                shown.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *rest)

    Recording(notebook, allow_errors=True).execute()
    assert "6/100" in shown[0]
    assert "<" not in shown[0]  # too early for a forecast
    assert re.search("12/100 .*<", shown[1])
    assert [output["data"] for output in notebook.cells[0].outputs] == [{"text/plain": ""}]
    assert notebook.cells[1].outputs[0]["traceback"] == [
        "line 2: with located('row 3'):",
        "InterpError: row 3: It is empty.",
    ]
