import json
from dataclasses import dataclass
from typing import ClassVar

import pandas
import pytest
import torch

import interp
from interp.analyzers.base import registry
from interp.analyzers.base.artifact import check_folder
from interp.analyzers.conformance import sample_model
from interp.store import artifacts
from tests.models import ROWS, assert_near, tiny_model, tiny_module

SITE = "resid_post.1"
TABLE = [{"text": ids, "weight": 1} for ids in ROWS]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Centre(interp.Artifact):
    """An artifact that is both an analyzer and an edit."""

    scale: float = 1.0

    def run(self, model, prompts):
        self.check(model)
        states = model.capture(prompts, SITE, at=-1)[SITE]
        return interp.Result.of(self, model, prompts, distances=self.scale * (states - self["mean"]).norm(dim=-1))

    def edits(self, model):
        self.check(model)
        return [interp.Add(SITE, -self["mean"])]

    def exports(self):
        return {"plain/mean.json": json.dumps(self["mean"].tolist()).encode()}


@dataclass(frozen=True)
class Mean:
    """The mean state of the last token."""

    note: str = ""
    name: ClassVar[str] = "mean"
    artifact_type: ClassVar[type] = Centre

    def fit(self, model, data):
        if data.store:
            states = torch.stack([row[SITE][-1] for row in data.store])
        else:
            states = model.capture(data.inputs(), SITE, at=-1)[SITE]
        metrics = {"rows": len(data), "weight": sum(row["weight"] for row in data)}
        return Centre.of(
            self, data.store or model, sites=SITE, metrics=metrics, tensors={"mean": states.mean(0)}, unit="x"
        )


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setitem(registry._BUILT_IN, "mean", f"{__name__}:Mean")


@pytest.fixture(scope="module")
def centre(model):
    return interp.fit(model, TABLE, Mean(), note="<b>hi</b>")


def test_a_file_a_table_and_a_store_give_the_same_fit(model, centre, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"ids": ids, "weight": 1}) + "\n" for ids in ROWS))
    interp.capture(model, TABLE, SITE, out=tmp_path / "store")
    with torch.no_grad():
        expected = torch.stack(
            [model.module(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, -1] for ids in ROWS]
        )
    for fitted in (
        centre,
        interp.fit(model, tmp_path / "rows.jsonl", Mean(), columns={"text": "ids"}),
        interp.fit(model, pandas.DataFrame(TABLE), Mean()),
        interp.fit(model, iter(TABLE), Mean()),
        interp.fit(None, tmp_path / "store", Mean()),
        interp.fit(None, interp.open(tmp_path / "store"), Mean()),
    ):
        assert_near(fitted["mean"], expected.mean(0))
        assert fitted.metrics == {"rows": 3, "weight": 3}
        fitted.check(model)


def test_it_reopens_as_its_own_class_and_traces_and_edits(model, centre, installed, tmp_path):
    opened = interp.open(centre.save(tmp_path / "centre"))
    assert type(opened) is Centre
    assert (opened.to_dict(), opened.describe()) == (centre.to_dict(), centre.describe())
    assert json.loads((tmp_path / "centre/plain/mean.json").read_text()) == centre["mean"].tolist()
    result = interp.trace(model, ROWS, opened, scale=2.0)
    assert (result.analyzer, result.settings) == ("mean", {"check_model": True, "scale": 2.0})
    with model.edit(opened):
        centred = model.capture(ROWS, SITE, at=-1)[SITE]
    assert_near(torch.tensor(result["distances"]), 2 * centred.norm(dim=-1))


def test_without_its_plug_in_it_opens_as_plain_data_that_still_draws_and_saves(centre, tmp_path):
    opened = interp.open(centre.save(tmp_path / "first"))
    assert type(opened) is interp.Artifact
    assert torch.equal(opened["mean"], centre["mean"])
    assert (opened["unit"], opened["rows"]) == ("x", 3)
    assert "&lt;b&gt;hi" in opened.to_html()
    assert "[32]" in repr(opened)
    assert Centre.open(opened.save(tmp_path / "second")).describe() == centre.describe()


def test_another_model_is_refused_unless_that_is_turned_off_which_is_recorded(model, centre, installed, tmp_path):
    other = tiny_model("llama", seed=1)
    with pytest.raises(interp.InterpError, match=r"another model.*check_model=False"):
        interp.trace(other, ROWS, centre)
    assert interp.trace(other, ROWS, centre, check_model=False).settings["check_model"] is False
    unchecked = interp.open(centre.save(tmp_path), check_model=False)
    assert interp.trace(other, ROWS, unchecked).settings["check_model"] is False
    assert interp.open(unchecked.save(tmp_path)).check_model
    centre.check(interp.load(tiny_module("llama").bfloat16()))


def test_edits_that_were_active_are_recorded(model):
    with model.edit(interp.Ablate("z.0")):
        fitted = interp.fit(model, TABLE, Mean())
    assert "With edits active: Ablate at z.0" in repr(fitted)


@pytest.mark.parametrize("failing", [1, 2])
def test_a_save_that_fails_leaves_the_old_artifact_whole(model, centre, tmp_path, monkeypatch, failing):
    centre.save(tmp_path)
    before, write, calls = sorted(tmp_path.iterdir()), artifacts.write_whole, []
    newer = interp.fit(model, TABLE[:2], Mean())

    def full_disk(path, content):
        calls.append(path)
        if len(calls) == failing:
            raise interp.InterpError("No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(interp.InterpError, match="No space"):  # noqa: PT012
        patch.setattr(artifacts, "write_whole", full_disk)
        newer.save(tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    assert torch.equal(interp.open(tmp_path)["mean"], centre["mean"])
    assert torch.equal(interp.open(newer.save(tmp_path))["mean"], newer["mean"])
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2.*Upgrade"),
        ("*.json", lambda data: data[:40], "cut short"),
        ("*.json", lambda data: b"[]", "no 'format'"),
        ("*.json", lambda data: data.replace(b'"metrics"', b'"other"'), "lacks 'metrics'"),
        ("*.json", lambda data: data.replace(b'"tensors-', b'"../tensors-'), "names no tensors"),
        ("*.safetensors", lambda data: data[:-1] + b"x", "checksum"),
    ],
)
def test_a_damaged_folder_is_refused(centre, tmp_path, pattern, damage, message):
    (path,) = centre.save(tmp_path).glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(interp.InterpError, match=message):
        interp.open(tmp_path)


def test_mistakes_are_named(model, centre, tmp_path):
    interp.capture(model, TABLE, SITE, out=tmp_path / "store")
    (tmp_path / "file").write_text("mine")
    for attempt, message in [
        (lambda: interp.fit(model, TABLE, "lens"), "nothing to fit.*interp trace"),
        (lambda: interp.fit(model, TABLE, centre), "fitted already"),
        (lambda: interp.fit(model, TABLE, Mean(), nose="a"), "Did you mean 'note'"),
        (lambda: interp.fit(None, TABLE, "dash-attention"), "model is needed"),
        (lambda: centre.save(tmp_path / "file"), "is a file"),
        (lambda: centre.save(tmp_path / "store"), "holds a store"),
        (lambda: interp.open(tmp_path), "neither an artifact"),
        (lambda: centre["maen"], "Did you mean 'mean'"),
    ]:
        with pytest.raises(interp.InterpError, match=message):
            attempt()


def test_another_choice_of_bos_is_refused_by_its_effect():
    bare = sample_model()
    with_bos, without = (interp.load(bare.module, tokenizer=bare.tokenizer, bos=bos) for bos in (True, False))
    rows = [{"text": "Ann", "weight": 1}]
    interp.trace(without, "Bob", interp.fit(bare, rows, Mean()))  # this tokenizer adds none by itself
    with pytest.raises(interp.InterpError, match=r"fitted with a BOS.*bos=True"):
        interp.trace(bare, "Bob", interp.fit(with_bos, rows, Mean()))
    with pytest.raises(interp.InterpError, match=r"fitted without a BOS.*--no-bos"):
        interp.trace(with_bos, "Bob", interp.fit(bare, rows, Mean()))


def test_an_artifact_takes_its_exports_with_it_and_replaces_no_other_file(model, centre, tmp_path):
    centre.save(tmp_path)
    centre.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    interp.Artifact.of(Mean(), model).save(tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*")} == {".json", ".safetensors", ".txt"}
    assert not (tmp_path / "plain").exists()

    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/mean.json").write_text("mine")
    with pytest.raises(interp.InterpError, match="would be replaced"):
        centre.save(tmp_path)
    assert (tmp_path / "plain/mean.json").read_text() == "mine"
    assert interp.open(tmp_path).tensors == {}


def test_a_name_that_ends_in_html_gets_its_page_and_never_a_folder(centre, tmp_path):
    assert centre.save(tmp_path / "centre.html").read_text(encoding="utf-8") == centre.to_html()
    with pytest.raises(interp.InterpError, match="no heat map or curve"):
        centre.save(tmp_path / "centre.pdf")
    with pytest.raises(interp.InterpError, match=r"cannot end in \.html"):
        check_folder(tmp_path / "other.html")
