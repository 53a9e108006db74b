"""What a report opens with, and the words that it uses."""

import io
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import pytest
from rich.console import Console

import interp
from interp.report import (
    Fold,
    Heatmap,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    Verdict,
    html_fragment,
    plain_text,
    print_blocks,
)
from interp.stats import Estimate
from tests.manual import ROOT

SAVED = [*ROOT.glob("tests/saved/*/*.json"), *(path.parent for path in ROOT.glob("tests/saved/*/*/artifact.json"))]
GRID = Heatmap([[0.5, -1]], ["a"], ["b", "c"], title="The KL")


def shown(*blocks):
    kind = type("Shown", (interp.Result,), {"findings": lambda self: list(blocks)})
    return kind("mine", {}, {"name": "m"})


@pytest.mark.parametrize("path", sorted(SAVED), ids=lambda path: path.name)
def test_every_built_in_report_opens_with_a_finding_of_its_own_and_one_picture(path):
    outcome = interp.open(path)
    (verdict,) = [block for block in outcome.findings() if isinstance(block, Verdict)]
    _, first, *rest = outcome.view(paged=True)
    assert first == verdict
    assert re.search(r"\d", verdict.finding) or verdict.beats is None
    assert [block for block in rest if block.template not in ("fold", "definitions")]
    assert not re.search(r"\w\(s\)|(?<![\d.,])\b1 (prompt|signal|edge|head|layer|token|window)s\b", str(outcome))


def test_the_sentence_names_the_strongest_controls():
    controls = {"length": 0.5, "TF-IDF": Estimate(0.8, 0.7, 0.9), "noise": 0.4, "absent": None}
    verdict = Verdict(True, "Why.").comparing("AUROC", {"the probe": Estimate(0.9, 0.85, 0.95)}, controls)
    assert verdict.finding == (
        "AUROC is 0.90 (0.85 to 0.95) for the probe, against 0.80 for TF-IDF and 0.50 for length, the strongest of 3 "
        "controls."
    )
    assert (
        "against 0.40 for noise and" in verdict.comparing("Loss", {"it": 0.1}, controls, lower_is_better=True).finding
    )
    assert Verdict(False, 'It says "Hi. Bye" at 0.5. More.').finding == 'It says "Hi. Bye" at 0.5.'


def test_small_values_are_not_all_written_as_zero():
    verdict = Verdict(True, "Why.").comparing("The effect", {"it": 0.0031}, {"noise": 0.00042})
    assert verdict.finding == "The effect is 0.0031 for it, against 0.00042 for noise."


def test_a_page_shows_one_picture_and_a_terminal_all_the_tables():
    table, caution = Table(["x"], [["7"]]), Note("Careful.", caution=True)
    result = shown(table, Verdict(True, "It is 1."), GRID, caution)
    _, _, first, picture, terms, details, _ = result.view(paged=True)
    assert (first, picture, details.summary, details.blocks) == (caution, GRID, "Details", [table])
    assert [term.name for term in terms.terms] == ["KL"]
    assert re.search(r"It is 1\..*7.*The KL.*KL: how far", str(result), re.DOTALL)
    assert str(shown(Verdict(None, "KL."), GRID, GRID)).count("KL: how far") == 1


def test_conformance_finds_a_verdict_that_nobody_would_see():
    class Hidden(interp.Result):
        def findings(self):
            return [Fold("More", [Verdict(True, "It is 1.")])]

    @dataclass(frozen=True)
    class Hides:
        result_type: ClassVar[type] = Hidden

        def run(self, model, prompts):
            return Hidden.of(self, model, prompts, value=1)

    with pytest.raises(interp.InterpError, match="opening: Its Verdict is inside a Fold"):
        interp.check_analyzer(Hides())


def test_without_colour_the_strongest_tokens_are_named_and_no_colour_is():
    block = ShadedTokens([ShadedRow(["a", " b", " c"], [0.1, 0.9, None])], legend="Blue is high.")
    assert 'strongest: " b" 0.9, "a" 0.1' in plain_text([block])
    assert "Blue" not in plain_text([block])
    print_blocks(
        [block], Console(file=(out := io.StringIO()), force_terminal=True, color_system="truecolor", no_color=False)
    )
    assert "Blue is high" in out.getvalue()
    assert "strongest" not in out.getvalue()


def test_a_page_sets_our_backticks_as_code_and_leaves_the_users_alone():
    assert "Set <code>verify</code> for &#34;`x`&#34; &lt;b&gt;" in html_fragment([Note('Set `verify` for "`x`" <b>')])


def test_a_small_figure_has_labels_that_do_not_touch_and_a_named_scale():
    grid = Heatmap([[0.2] * 12] * 12, range(12), range(12), "layer\\head", limit=1, unit="probability")
    figure = shown(grid).figure(size=(3.3, 2.5))
    figure.draw_without_rendering()
    axes, bar = figure.axes
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert all(right.x0 - left.x1 > 3 for left, right in pairwise(boxes))
    assert (axes.get_xlabel(), bar.get_ylabel(), bar.get_ylim()) == ("head", "probability", (0, 1))


def test_a_character_without_a_font_is_one_message_and_none_in_svg(tmp_path, recwarn):
    result = shown(Heatmap([[1, 2]], ["a"], ["\U0002a6a5", "\U0002a6a6"]))
    result.save_figure(tmp_path / "a.svg")
    assert not recwarn
    with pytest.warns(interp.InterpWarning, match="No installed font") as raised:
        result.save_figure(tmp_path / "a.png")
    assert len(raised) == 1
