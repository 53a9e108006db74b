"""The line under a report's heading says whether the finding beat its control, also for what format 1 saved."""

import re
from pathlib import Path

import pytest

import interp
from interp.report import Heading, Note, Verdict, arranged

SAVED = Path(__file__).parents[1] / "saved" / "format-1"
WITHOUT_A_CONTROL = {
    "activation-patching", "path-patching", "lens", "generate", "shadow", "attention-profile.json",
    "attribution",  # format 1's had another scale
    "memorisation",  # the tiny model reproduces nothing
}  # fmt: skip
PATHS = [*sorted(SAVED.glob("*.json")), *sorted(path.parent for path in SAVED.glob("*/artifact.json"))]


def first_lines(found):
    """In the terminal, and on the page."""
    terminal = " ".join(repr(found).split("\n\n")[1].split())
    page = re.sub("<[^>]*>", "", re.search(r'class="verdict[^>]*>(.*?)</p>', found.to_html(), re.S)[1]).strip()
    assert terminal.split(".")[0] == page.split(".")[0]
    return terminal


@pytest.mark.parametrize("path", [p for p in PATHS if not {p.name, p.stem} & WITHOUT_A_CONTROL], ids=lambda p: p.name)
def test_every_analyzer_with_a_control_opens_with_its_verdict(path):
    assert isinstance(interp.open(path).view()[1], Verdict)


def test_a_verdict_comes_before_the_cautions_and_replaces_its_copy_among_them():
    heading, other, verdict = Heading("fit"), Note("Few rows.", caution=True), Verdict(False, "Random does as well.")
    blocks = [heading, other, Note(verdict.reason, caution=True), Note("Found."), verdict]
    assert arranged("fit", blocks[:3], blocks[3:], paged=False) == [heading, verdict, other, Note("Found.")]


def figure(value, margin=0.05):
    return {"value": value, "low": value - margin, "high": value + margin}


@pytest.mark.parametrize(
    ("value", "held_out", "said"),
    [
        (0.9, True, "Beats its control"),
        (0.9, False, "Not tested against a control"),
        (0.22, True, "Not shown to beat its control"),
    ],
)
def test_a_second_opinion_names_the_methods_that_do_no_better_than_random_heads(value, held_out, said):
    opinion = interp.open(SAVED / "second-opinion.json")
    for method in opinion["faithfulness"]:
        opinion["faithfulness"][method] = figure(value if method == "eap" else 0.9) | {"control": figure(0, 0.2)}
    opinion.data.update(ranked_on=[0, 1], tested_on=[2, 3] if held_out else [0, 1])
    assert first_lines(opinion).startswith(said)
    assert ("are not shown to beat random sets: EAP-IG." in first_lines(opinion)) == (value < 0.9)


@pytest.mark.parametrize(
    ("accuracy", "reproduced", "said"), [(0.5, 0, "Beats"), (0.88, 0, "Not shown"), (0.5, 4, "Not shown")]
)
def test_a_gss_fit_must_clearly_beat_each_random_steer_on_unseen_windows_too(accuracy, reproduced, said):
    steer = interp.open(SAVED / "gss")

    def effect(accuracy, reproduced):
        return {"windows": 8, "reproduced": reproduced, "accuracy": figure(accuracy), "fired": 0.5}

    steer.data["overlap"] = {"seen": 0.5, "unseen": 0.0}
    for outcome in steer["test"].values():
        outcome["effect"] = {"seen": effect(0.9, 3), "unseen": effect(0.9, 3)}
    steer["test"]["fitted"]["effect"] = {"seen": effect(0.5, 0), "unseen": effect(accuracy, reproduced)}
    assert first_lines(steer).startswith(said)


@pytest.mark.parametrize(
    ("ours", "changes", "said"),
    [
        (figure(0.9), {}, "Beats"),
        (figure(0.1), {}, "Not shown"),
        (figure(0.9), {"overlap": 2}, "Not tested"),
        ({"value": 0.9, "low": None, "high": None}, {}, "Not tested"),
    ],
)
def test_a_circuit_beats_random_ones_only_on_other_prompts_and_with_an_interval(ours, changes, said):
    scored = interp.open(SAVED / "faithfulness.json")
    scored["control"]["faithfulness"] = figure(0, 0.2)
    scored.data.update(faithfulness=ours, **changes)
    assert first_lines(scored).startswith(said)
