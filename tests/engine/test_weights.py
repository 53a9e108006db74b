from dataclasses import replace

import pytest
import torch

import interp
from interp.engine import Component
from tests.models import IOI, ROWS, assert_near, random_vector, tiny_model, tiny_module
from tests.plain_hooks import plain_sites


def test_the_three_real_models_pass_every_check(real):
    assert [(check.name, check.passed) for check in real.check()] == [
        (n, True) for n in ("attention", "residual", "neurons", "weights")
    ]


def test_folded_weights_equal_transformer_lenss(gpt2):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(gpt2.name, device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True)
    theirs, ours = bridge.blocks[9].attn, gpt2.weights.attention(9)
    for name, projection in {"Q": ours.query(), "K": ours.key(), "V": ours.value(), "O": ours.output()}.items():
        assert_near(projection.weight, getattr(theirs, f"W_{name}").detach())
        assert_near(projection.bias, getattr(theirs, f"b_{name}").detach())
    unembedding = gpt2.weights.unembedding().folded().weight
    assert_near(unembedding - unembedding.mean(1, keepdim=True), bridge.W_U.detach())


def test_a_head_score_splits_over_upstream_components(gpt2):
    """Head 9.9, from the last token to " Mary": every pair of a query-side and a key-side part, biases too."""
    parts = gpt2.decompose(IOI, "resid_pre.9", at=[-1, 1], folded=True)
    attention = gpt2.weights.attention(9)
    shares = (parts.vectors / attention.norm.scale(parts.total)[..., None, None])[0]
    queries, keys = (
        torch.cat([share @ reader.weight, reader.bias[None]])
        for share, reader in zip(shares, (attention.query(9), attention.key(9)), strict=True)
    )
    expected = plain_sites(gpt2.module, gpt2.tokenizer(IOI).input_ids)["scores.9"][0, 9, -1, 1]
    assert (queries @ keys.T * attention.scale).sum().item() == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("site", ["resid_pre.0", "resid_pre.2", "resid_post.1"])
def test_components_add_up_to_the_stream(tiny, site):
    parts = tiny.decompose(ROWS, site, at=None)
    assert_near(parts.vectors.sum(-2)[2:, :5], plain_sites(tiny.module, ROWS[2])[site])
    assert not parts.vectors[1, 3:].any()


def test_a_heads_component_is_what_ablating_it_removes(tiny):
    parts = tiny.decompose(ROWS)
    clean = tiny.capture(ROWS, "attn_out.1", at=-1)["attn_out.1"]
    with tiny.edit(interp.Ablate("z.1.2")):
        ablated = tiny.capture(ROWS, "attn_out.1", at=-1)["attn_out.1"]
    assert_near(parts.vectors[:, parts.components.index(Component("head", 1, 2))], clean - ablated)


def test_what_an_edit_adds_is_a_component_of_its_own(tiny):
    vector = random_vector(32)
    with tiny.edit(interp.Add("resid_post.0", vector)):
        parts = tiny.decompose(ROWS)
    assert parts.components[-1] == Component("edits")
    assert_near(parts.vectors[:, -1], vector.expand(3, -1))


@pytest.mark.parametrize("analyzer", ["acc", "attribution"])
def test_a_foreign_hook_that_changes_the_stream_is_noticed(tiny, analyzer):
    tiny.check()
    tiny.architecture.blocks[0].register_forward_hook(lambda _, args, output: output + random_vector(32))
    with pytest.raises(interp.InterpError, match=r"add up.*Hooks of your own"):
        interp.trace(tiny, ROWS[0], analyzer)


@pytest.mark.parametrize("analyzer", ["acc", "lens"])
def test_a_check_follows_the_users_hooks_as_they_come_and_go(analyzer):
    model = tiny_model("gpt2")
    clean = interp.trace(model, ROWS[0], analyzer)
    steering = model.module.transformer.ln_f.register_forward_hook(lambda _, args, output: output + random_vector(32))
    with steering, pytest.raises(interp.InterpError, match=r"at logits.*Hooks of your own"):
        interp.trace(model, ROWS[0], analyzer)
    assert interp.trace(model, ROWS[0], analyzer) == clean


def test_a_model_that_fails_a_check_is_refused_by_name():
    module = tiny_module("llama")
    module.model.layers[1].register_forward_hook(lambda _, args, output: output * 1.1)
    model = interp.load(module)
    assert [check.passed for check in model.check()][:2] == [True, False]
    assert model.capture(ROWS, ["resid_post.1", "z.1"])["z.1"].any()
    for refused in (lambda: model.capture(ROWS, "attn_out.1"), lambda: interp.trace(model, ROWS, "acc")):
        with pytest.raises(interp.InterpError, match=r"add up to the residual stream failed.*resid_post\.1"):
            refused()


def test_a_wrong_record_fails_the_checks():
    mislaid = interp.load(tiny_module("gpt_neox"), family=replace(interp.family("gpt_neox"), qkv_layout="stacked"))
    assert not mislaid.check()[0].passed
    wrong_norm = interp.load(tiny_module("llama"), family=replace(interp.family("llama"), norm="layer"))
    assert [check.passed for check in wrong_norm.check()] == [True, True, True, False]
    with pytest.raises(interp.InterpError, match="expects a submodule 'layers'"):
        interp.load(tiny_module("gpt2"), family="llama")


def test_views_follow_weights_that_change():
    model = tiny_model("gpt2")
    before = model.weights.attention(0).query().weight
    model.module.transformer.h[0].attn.c_attn.weight.data *= 2
    assert_near(model.weights.attention(0).query().weight, 2 * before)
