"""The decoder of an encoder-decoder, in the user's own calls."""

from functools import cache

import pytest
import torch
import transformers

import interp
from tests.models import assert_near, footprint, random_vector

QUESTIONS = ["Translate to German: The house is small.", "What is the capital of France?"]


@cache
def flan():
    return interp.load("google/flan-t5-small", device="cpu")


def generate(model, **options):
    given = model.tokenizer(QUESTIONS, return_tensors="pt", padding=True)
    return model.module.generate(**given, max_new_tokens=6, min_new_tokens=6, **options)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
@pytest.mark.parametrize("site", ["decoder.resid_post.3", "decoder.block.3"])
def test_steering_equals_a_plain_hook(site, options):
    model, vector = flan(), 150 * random_vector(512)
    before, unsteered = footprint(model.module), generate(model, **options)
    with model.module.decoder.block[3].register_forward_hook(lambda _, args, out: (out[0] + vector, *out[1:])):
        expected = generate(model, **options)
    with model.edit(interp.Add(site, vector)):
        assert generate(model, **options).tolist() == expected.tolist() != unsteered.tolist()
    assert footprint(model.module) == before


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_watch_equals_the_hidden_states_and_positions_count_from_the_start_token(use_cache):
    model, vector = flan(), 150 * random_vector(512)
    with model.edit(interp.Add("decoder.resid_post.1", vector, at=2)), model.watch("decoder.resid_post.3") as seen:
        ids = generate(model, use_cache=use_cache)
    at_two = torch.eye(6)[2, :, None] * vector
    given = model.tokenizer(QUESTIONS, return_tensors="pt", padding=True)
    with model.module.decoder.block[1].register_forward_hook(lambda _, args, out: (out[0] + at_two, *out[1:])):
        states = model.module(**given, decoder_input_ids=ids[:, :-1], output_hidden_states=True).decoder_hidden_states
    assert_near(seen["decoder.resid_post.3"], states[4].detach())


def test_the_encoder_and_the_decoder_are_edited_in_one_block():
    config = transformers.BartConfig(d_model=16, encoder_layers=2, decoder_layers=2, vocab_size=97)
    config.update({"encoder_attention_heads": 2, "decoder_attention_heads": 2})
    module, vector = transformers.BartForConditionalGeneration(config).eval(), random_vector(16)
    model, given = (
        interp.load(module),
        {"input_ids": torch.tensor([[4, 5, 6]]), "decoder_input_ids": torch.tensor([[2, 7]])},
    )
    with (
        module.model.encoder.layers[0].register_forward_hook(lambda _, args, out: out + vector),
        module.model.decoder.layers[1].register_forward_hook(lambda _, args, out: out - vector),
    ):
        expected = module(**given).logits.detach()
    with model.edit(interp.Add("resid_post.0", vector), interp.Add("decoder.resid_post.1", -vector)):
        assert_near(module(**given).logits.detach(), expected)


def test_a_decoder_cannot_be_captured_without_its_encoder():
    with pytest.raises(interp.InterpError, match=r"model\.watch"):
        flan().capture(QUESTIONS, "decoder.resid_post.3")
    with pytest.raises(interp.InterpError, match="separate calls"), flan().watch(["resid_post.1", "decoder.block.1"]):
        pass
