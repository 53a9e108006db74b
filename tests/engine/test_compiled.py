"""Edits and watches reach a model that was compiled before the block."""

import pytest
import torch
import transformers

import interp
from tests.models import LONG_ROW, assert_near, random_vector, tiny_model

IDS, VECTOR = torch.tensor([LONG_ROW]), 5 * random_vector(32)


class CountingBackend:
    runs = 0

    def __call__(self, graph, _):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CountingBackend()
    torch.compiler.reset()


def steered_by_hand():
    module = tiny_model("llama").module
    module.model.layers[1].register_forward_hook(lambda _, args, output: output + VECTOR)
    return module


def test_generate_that_compiles_by_itself_is_steered_and_then_compiled_again(backend):
    model, config = tiny_model("llama"), transformers.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices = True  # as on a GPU
    model.module.generation_config.compile_config = config

    def generate():
        return model.module.generate(IDS, max_new_tokens=8, cache_implementation="static")

    plain = generate()
    assert "_compiled_call" in vars(model.module)
    with model.edit(interp.Add("resid_post.1", VECTOR)):
        assert torch.equal(generate(), steered_by_hand().generate(IDS, max_new_tokens=8))
    assert torch.equal(generate(), plain)


@pytest.mark.parametrize("how", ["a wrapper", "its forward", "in place", "one layer"])
@torch.no_grad()
def test_a_model_compiled_by_the_user(backend, how):
    model = tiny_model("llama")
    call = torch.compile(model.module, backend=backend) if how == "a wrapper" else model.module
    if how == "its forward":
        call.forward = torch.compile(call.forward, backend=backend)
    elif how != "a wrapper":
        (call if how == "in place" else call.model.layers[1]).compile(backend=backend)
    plain, expected = call(IDS).logits, steered_by_hand()(IDS, output_hidden_states=True)

    with model.edit(interp.Add("resid_post.1", VECTOR)):
        assert_near(call(IDS).logits, expected.logits)
    with model.watch("resid_post.0") as seen:
        call(IDS)
    assert_near(seen["resid_post.0"], expected.hidden_states[1])
    runs = backend.runs
    assert_near(call(IDS).logits, plain)
    assert backend.runs > runs
