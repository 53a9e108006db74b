import copy
import json

import pytest
import torch

import interp
from interp.engine import Fingerprint
from tests.models import tiny_model, tiny_module

SITES = ["resid_post.1", "pattern.0", "scores.1.2", "z.2"]


def _stored(model, sites=SITES):
    return Fingerprint.from_dict(json.loads(json.dumps(Fingerprint.of(model, sites).to_dict())))


def _nudged(module, share):
    module, random = copy.deepcopy(module), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in module.parameters():
            weight += share * weight.std() * torch.randn(weight.shape, generator=random)
    return module


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_copy_passes_in_any_precision_and_a_fine_tune_in_none(tiny, dtype):
    mark, rounded = _stored(tiny), interp.load(copy.deepcopy(tiny.module).to(dtype))
    assert mark.difference(rounded) is None
    assert _stored(rounded).difference(tiny) is None
    assert "activations at" in mark.difference(interp.load(_nudged(tiny.module, 0.02).to(dtype)))


def test_edits_and_later_layers_play_no_part(tiny):
    mark = _stored(tiny, "resid_post.0")
    with torch.no_grad():
        next(tiny.anatomy.blocks[2].parameters()).mul_(2)
    with tiny.edit(interp.Ablate("z.0")):
        assert mark.difference(tiny) is None


def test_other_shapes_and_settings_are_told_apart():
    mark = _stored(tiny_model("llama"))
    assert "cannot be read" in mark.difference(tiny_model("llama", num_hidden_layers=2))
    assert "differ" in mark.difference(tiny_model("llama", hidden_size=16))
    assert "differ" in mark.difference(tiny_model("llama", rope_parameters={"rope_theta": 3.0, "rope_type": "default"}))


def test_a_module_without_fixed_inputs_is_known_by_its_weights():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4))
    mark = _stored(interp.load(module), "0")
    assert mark.difference(interp.load(copy.deepcopy(module))) is None
    assert mark.difference(interp.load(_nudged(module, 0.01))) == "its weights differ"


def test_pretrained_models_pass_in_bfloat16(real):
    assert _stored(real, "resid_post.-1").difference(interp.load(real.name, dtype="bfloat16")) is None


def test_another_vocabulary_is_another_model(gpt2, pythia):
    module = tiny_module("gpt2")
    mark = _stored(interp.load(module, tokenizer=gpt2.tokenizer))
    assert "vocabulary" in mark.difference(interp.load(module, tokenizer=pythia.tokenizer))
