"""What an earlier version wrote must open, whole. The sweep's checkpoint is in tests/analyzers/patching/golden."""

import json
import shutil
from dataclasses import is_dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import interp
from interp.analyzers.base.registry import find_analyzer, find_result_type
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from interp.analyzers.dc_sae.training import DictionaryTrainer
from interp.store import to_plain
from tests.models import assert_near
from tests.saved.write import SITE, fit_dc_sae, samples

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
SAVED = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("path", sorted(SAVED.parent.glob("*/*.json")), ids=lambda path: path.stem)
def test_a_result_opens_as_its_class_and_draws_itself(path):
    result = interp.open(path)
    assert type(result) is find_result_type(result.analyzer) is not None
    assert [result.to_dict()] == json.loads(path.read_bytes())["results"]
    assert "Settings and provenance" in result.to_html()
    assert len(result.to_frame()) == len(result.records())
    assert is_dataclass(result.found)
    assert to_plain(result.found).items() >= result.data.items()


def test_findings_that_lack_a_key_are_called_damaged():
    saved = interp.open(SAVED / "lens.json").to_dict()
    del saved["lenses"][0]["top_probs"]
    with pytest.raises(interp.InterpError, match="findings of lens are damaged: they lack 'top_probs'"):
        interp.Result.from_dict(saved).to_html()


@pytest.mark.parametrize("path", sorted(SAVED.parent.glob("*/*/artifact.json")), ids=lambda path: path.parent.name)
def test_an_artifact_opens_as_its_class_and_still_works_on_its_model(path):
    artifact, manifest, model = interp.open(path.parent), json.loads(path.read_bytes()), sample_model()
    assert type(artifact) is find_analyzer(manifest["analyzer"]).artifact_type
    assert artifact.to_dict().items() <= manifest.items()
    expected = safetensors.torch.load_file(path.parent / manifest["tensors"]["file"])
    torch.testing.assert_close(artifact.tensors, expected, rtol=0, atol=0, equal_nan=True)
    assert "Settings and provenance" in artifact.to_html()
    record = to_plain(artifact.found)
    assert record.pop("metrics", {}).items() >= artifact.metrics.items()
    assert record.keys() >= artifact.data.keys()
    artifact.check(model)
    if hasattr(artifact, "run"):
        assert len(interp.trace(model, sample_prompts(), artifact).prompts) == 4
    if hasattr(artifact, "edits"):
        with model.edit(artifact):
            assert model.capture(sample_prompts(), "logits", at=-1)["logits"].isfinite().all()


def test_a_store_holds_what_its_model_computes():
    store, model = interp.open(SAVED / "store"), sample_model()
    store.verify()
    assert store.rows.to_dict("records") == sample_data()[:3]
    for index, row in enumerate(store):
        hidden = model.module(torch.tensor([store.token_ids(index)]), output_hidden_states=True).hidden_states
        assert_near(row[SITE], hidden[2][0].detach())


def test_a_finished_dc_sae_checkpoint_is_not_trained_again(tmp_path, monkeypatch):
    expected = fit_dc_sae(None)
    monkeypatch.delattr(DictionaryTrainer, "step")
    resumed = fit_dc_sae(shutil.copytree(SAVED / "dc-sae-checkpoint", tmp_path / "run"))
    assert_near(resumed["W_dec"], expected["W_dec"], 1e-3)


def test_every_kind_of_file_has_a_sample():
    assert not samples().keys() - {path.name for path in SAVED.parent.glob("*/*")}, "Run tests.saved.write."
