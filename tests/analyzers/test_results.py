import json
import textwrap

import pandas
import pytest
import torch

import interp
from interp.analyzers.acc import ACC
from interp.analyzers.base.registry import analyzer_names, find_analyzer
from interp.store import to_plain
from tests.models import IOI, ROWS, tiny_model

PLUG_IN = """
    from dataclasses import dataclass
    import interp

    @dataclass(frozen=True)
    class Norms:
        '''The length of the residual at the last token.'''
        layer: int = 0

        def run(self, model, prompts):
            site = f"resid_post.{self.layer}"
            return interp.Result.of(self, model, prompts, norms=model.capture(prompts, site, at=-1)[site].norm(dim=-1))
"""


@pytest.mark.parametrize("name", ["acc", "lens", "attribution"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_result_reopens_whole(gpt2, tmp_path, name, count):
    second = interp.Prompt("Hello", " there", " where") if name == "attribution" else "Hello"
    result = interp.trace(gpt2, [interp.Prompt(IOI, " Mary", " John"), second][:count], name)
    reopened = interp.open(result.save(tmp_path / "new folder" / "result.json"))
    assert type(reopened) is type(result)
    assert reopened == result
    assert reopened.to_frame().equals(result.to_frame())
    assert (repr(reopened), reopened._repr_html_()) == (repr(result), result._repr_html_())
    saved = json.loads((tmp_path / "new folder" / "result.json").read_text())
    assert saved == {"format": 1, "results": [result.to_dict()]}
    assert saved["results"][0]["model"]["revision"] == gpt2.revision
    assert saved["results"][0]["prompts"][0]["token_ids"] == gpt2.tokenizer(IOI).input_ids


def test_an_object_and_a_name_with_settings_are_the_same(tiny):
    assert interp.trace(tiny, ROWS, ACC(tau=0.5)) == interp.trace(tiny, ROWS, "acc", tau=0.5)
    assert interp.trace(tiny, ROWS, ACC(tau=0.5), seed=1).settings["seed"] == 1
    with pytest.raises(interp.InterpError, match="Did you mean 'lens'"):
        interp.trace(tiny, ROWS, "lense")


def test_a_plug_in_needs_only_an_entry_point(tmp_path, monkeypatch, capsys):
    from interp.cli import main

    (tmp_path / "norms_plug_in.py").write_text(textwrap.dedent(PLUG_IN))
    info = tmp_path / "norms_plug_in-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: norms-plug-in\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[interp.analyzers]\nnorms = norms_plug_in:Norms\nbroken = absent:X\n")
    model = tiny_model("gpt2")
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        result = interp.trace(model, ROWS, "norms", layer=1)
        with pytest.raises(SystemExit, match="0"):
            main(["list"])
    listing = capsys.readouterr().out
    assert "The length of the residual" in listing
    assert "'broken' (absent:X) failed to import" in listing
    assert (result.analyzer, result.settings) == ("norms", {"layer": 1})
    assert list(result.to_frame()["norms"]) == result["norms"]
    assert f"{result['norms'][2]:.4g}" in result.to_html()
    assert interp.open(result.save(tmp_path / "norms.json")) == result  # with the plug-in gone


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "results": [{"analyzer"', "cut short"),
        ('{"format": 2, "results": []}', "Upgrade interp"),
        ('{"text": "hello"}', "no 'format' number"),
        ('{"format": 1, "results": [3]}', "damaged"),
    ],
)
def test_a_file_that_is_no_result_is_named_as_such(tmp_path, content, message):
    (tmp_path / "result.json").write_text(content)
    with pytest.raises(interp.InterpError, match=message):
        interp.open(tmp_path / "result.json")


def test_tables_and_long_lists_among_the_settings_are_recorded_by_size_and_checksum():
    texts = [f"text {index} " * 50 for index in range(100)]
    table, listed = to_plain(pandas.DataFrame({"text": texts}), brief=True), to_plain(texts, brief=True)
    assert table.keys() == listed.keys() == {"rows", "sha256"}
    assert table["rows"] == 100
    assert to_plain(pandas.Series(texts), brief=True) == listed != to_plain(texts[::-1], brief=True)
    assert to_plain([{"b", "a"}, torch.float16], brief=True) == [["a", "b"], "float16"]


def test_results_of_different_prompts_are_told_apart_as_settings():
    first, second = (interp.trace(tiny_model("gpt2"), ids, "lens").describe() for ids in ROWS[:2])
    assert first != second


@pytest.mark.parametrize("name", analyzer_names())
def test_settings_are_keywords_and_are_checked_when_an_analyzer_is_made(name):
    with pytest.raises(TypeError, match="positional"):
        find_analyzer(name)(1)
    with pytest.raises(interp.InterpError, match="has no setting 'colour'"):
        find_analyzer(name)(colour=1)


def test_a_misspelt_choice_does_not_pick_another_method():
    with pytest.raises(interp.InterpError, match="signal_frame cannot be 'rotate'"):
        ACC(signal_frame="rotate")
