import copy
import json

import peft
import pytest
import torch

import interp
from interp.engine import Fingerprint
from tests.models import random_vector, tiny_model, tiny_module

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
        next(tiny.architecture.blocks[2].parameters()).mul_(2)
    with tiny.edit(interp.Ablate("z.0")):
        assert mark.difference(tiny) is None


def test_other_shapes_and_settings_are_told_apart():
    mark = _stored(tiny_model("llama"))
    assert "cannot be read" in mark.difference(tiny_model("llama", num_hidden_layers=2))
    assert "differ" in mark.difference(tiny_model("llama", hidden_size=16))
    assert "rope_theta is 3" in mark.difference(
        tiny_model("llama", rope_parameters={"rope_theta": 3.0, "rope_type": "default"})
    )


def test_a_module_without_fixed_inputs_is_known_by_its_weights():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4))
    mark = _stored(interp.load(module), "0")
    assert mark.difference(interp.load(copy.deepcopy(module))) is None
    assert mark.difference(interp.load(_nudged(module, 0.01))) == "its weights differ"


def test_pretrained_models_pass_in_bfloat16(real):
    half = interp.load(real.name, dtype="bfloat16")
    assert _stored(real, "resid_post.-1").difference(half) is None
    rounded = _stored(half, ["resid_post.-1", "z.-1", "mlp_out.3"])
    assert (rounded.difference(real), _as_released(rounded).difference(real)) == (None, None)


def test_another_vocabulary_is_another_model(gpt2, pythia):
    module = tiny_module("gpt2")
    mark = _stored(interp.load(module, tokenizer=gpt2.tokenizer))
    assert "vocabulary" in mark.difference(interp.load(module, tokenizer=pythia.tokenizer))


def _updated(weight, share):
    """Adds an update of rank 8 whose norm is this share of the weight's."""
    update = random_vector(len(weight), 8) @ random_vector(8, weight.shape[1], seed=1)
    weight.data += (update * share * weight.float().norm() / update.norm()).to(weight.dtype)


def _as_released(mark):
    """What format 1 first held."""
    return Fingerprint(mark.tokenizer, mark.epsilon, mark.activations, mark.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_small_update_to_any_one_weight_is_another_model(dtype):
    model = interp.load(tiny_module("mixtral").to(dtype))
    mark = _stored(model, ())
    for name, weight in model.module.named_parameters():
        before = weight.data.clone()
        weight.data.view(-1)[-1] += 0.25  # such as a token or an expert that the fixed input does not use
        assert name.removeprefix("model.") in mark.difference(model)
        weight.data.copy_(before)
    assert mark.difference(model) is None


def test_a_rank_8_update_to_one_layer_of_a_bfloat16_model_is_refused(smollm2):
    model = interp.load(smollm2.name, dtype="bfloat16")
    marks = [_stored(one, "resid_post.-1") for one in (model, smollm2)]
    for layer, share in ((3, 0.005), (17, 0.005), (28, 0.005), (12, 0.5)):
        weight = model.module.model.layers[layer].mlp.down_proj.weight
        before = weight.data.clone()
        _updated(weight, share)
        for mark in marks:
            assert f"layers.{layer}.mlp.down_proj.weight" in mark.difference(model)
            assert share < 0.5 or "activations at" in _as_released(mark).difference(model)
        weight.data.copy_(before)
    assert [one.difference(model) for mark in marks for one in (mark, _as_released(mark))] == [None] * 4


def test_half_precision_excuses_only_what_rounding_explains():
    mark = _stored(interp.load(tiny_module("llama").bfloat16()), "resid_post.2")
    other = tiny_module("llama", rope_parameters={"rope_theta": 300.0, "rope_type": "default"}).bfloat16()
    assert mark.difference(interp.load(other)) == "its rope_parameters.rope_theta is 300, not 10000"
    assert "activations at" in _as_released(mark).difference(interp.load(other))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_makes_another_model_while_it_is_on(dtype):
    model = interp.load(tiny_module("llama").to(dtype))
    mark = _stored(model)
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["down_proj"], lora_alpha=1, init_lora_weights=False)
    adapted = peft.get_peft_model(model.module, settings)
    with_adapter = _stored(model)
    assert mark.difference(model) is not None
    with adapted.disable_adapter():
        assert (mark.difference(model), with_adapter.difference(model) is None) == (None, False)
