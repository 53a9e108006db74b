"""The model is the user's module as it is now, whatever was done to it after `load`."""

import copy
from dataclasses import replace

import peft
import pytest
import torch
from torch import nn

import interp
from tests.models import ROWS, assert_near, random_vector, tiny_model, tiny_module

PAIR = interp.Prompt(ROWS[0], 3, 4, ROWS[0][::-1])


def new_head(module):
    head = nn.Linear(32, 97, bias=False)
    head.weight.data = random_vector(97, 32)
    module.set_output_embeddings(head)


def new_block(module):
    module.model.layers[1] = tiny_module("llama", seed=5).model.layers[1]


def fewer_blocks(module):
    del module.model.layers[2]
    module.config.num_hidden_layers = 2


def new_trunk(module):
    module.model = tiny_module("llama", seed=5, num_hidden_layers=4).model
    module.config = module.model.config


def patched_forward(module):
    forward = module.model.layers[2].forward
    module.model.layers[2].forward = lambda *args, **kwargs: forward(*args, **kwargs) + random_vector(32)


@pytest.mark.parametrize("change", [new_head, new_block, fewer_blocks, new_trunk, patched_forward, nn.Module.double])
def test_results_follow_a_module_that_changes_after_load(change):
    model = tiny_model("llama", tie_word_embeddings=False)
    interp.trace(model, PAIR, "lens")
    change(model.module)
    logits = model.module(torch.tensor(ROWS[:1])).logits[0, -1].detach()
    result = interp.trace(model, PAIR, "activation-patching", site="resid_post")
    assert result["clean"] == pytest.approx(float(logits[3] - logits[4]), abs=1e-4)
    assert result["values"][-1] == pytest.approx(result["clean"], abs=1e-4)
    assert model.n_layers == len(model.module.model.layers)
    with model.edit(interp.Ablate("resid_post.-1")):
        assert not model.capture(ROWS[0], "logits")["logits"].any()


def test_a_handle_follows_another_module_that_it_is_given():
    model = tiny_model("llama")
    model.module = tiny_module("gpt2")
    with model.edit(interp.Ablate("mlp_out.0")):
        ours = model.capture(ROWS[0], "logits")["logits"]
    with model.module.transformer.h[0].mlp.register_forward_hook(lambda _, args, output: output * 0):
        assert_near(ours, model.module(torch.tensor(ROWS[:1])).logits.detach())


def test_a_resized_vocabulary_and_another_tokenizer_are_followed(gpt2):
    model = tiny_model("gpt2")
    model.module.resize_token_embeddings(50257, mean_resizing=False)
    model.tokenizer = gpt2.tokenizer
    logits = model.module(torch.tensor([[15496]])).logits[0, -1].detach()
    lens = interp.trace(model, interp.Prompt("Hello", 40000, 7), "lens")["lenses"][0]
    assert lens["layers"][-1]["logit_diff"] == pytest.approx(float(logits[40000] - logits[7]), abs=1e-4)


def test_a_result_says_which_adapters_acted():
    model = tiny_model("llama")
    assert "adapters" not in model.describe()
    adapted = peft.get_peft_model(model.module, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    for handle in (model, interp.load(adapted)):
        on = interp.trace(handle, PAIR, "lens")
        with adapted.disable_adapter():
            off = interp.trace(handle, PAIR, "lens")
        assert (on.model["adapters"], off.model["adapters"]) == (["default"], [])
        assert on["lenses"] != off["lenses"]


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
    ids=["cuda", "cpu"],
)
def test_running_out_of_memory_in_a_self_check_is_no_verdict(monkeypatch, error):
    def fail(*_):
        raise error

    model = tiny_model("llama")
    expected = interp.trace(interp.load(copy.deepcopy(model.module)), PAIR, "lens")
    with monkeypatch.context() as patched:
        patched.setattr(nn.functional, "embedding", fail)
        for call in (lambda: interp.trace(model, PAIR, "lens"), lambda: interp.load(model.module)):
            with pytest.raises(type(error), match="memory"):
                call()
    assert interp.trace(model, PAIR, "lens") == expected


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_record_with_gate_and_up_swapped_fails_a_check(family):
    swapped = replace(interp.family(family), mlp_pre="mlp.up_proj", mlp_linear="mlp.gate_proj")
    model = interp.load(tiny_module(family), family=swapped)
    assert [check.passed for check in model.check()] == [True, True, False, True]
    with pytest.raises(interp.InterpError, match=r"goes through the activation.*failed"):
        model.capture(ROWS, "mlp_pre.1")
    assert_near(*(one.capture(ROWS, "mlp_post.1")["mlp_post.1"] for one in (model, tiny_model(family))))
