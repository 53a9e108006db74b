import pytest
import torch

import interp
from interp.engine.sites import aliases, unalias
from tests.interop.peers import bridge_of
from tests.models import IOI, MORE_FAMILIES, REAL, ROWS, SHORT, assert_near, real_model, tiny_model, tiny_module
from tests.plain_hooks import plain_sites, real_part, single


def test_every_site_equals_plain_hooks(real):
    acts = real.capture(IOI, real.sites)
    expected = plain_sites(real.module, acts.token_ids[0])
    assert set(acts) == set(expected)
    for site in acts:
        assert_near(real_part(acts, site, 0), single(expected, site), 1e-6)


@pytest.mark.real
@pytest.mark.parametrize("key", REAL)
def test_every_site_equals_transformer_lens(key):
    from transformer_lens.model_bridge import TransformerBridge

    # The bridge attends eagerly. Pythia's scores reach 1e5, so another kernel would differ by its rounding.
    model = interp.load(REAL[key], device="cpu", attn_implementation="eager")
    ids = model.tokenize(IOI)[0].ids
    with torch.no_grad():
        _, cache = TransformerBridge.boot_transformers(REAL[key], device="cpu").run_with_cache(torch.tensor([ids]))
    names = [name for layer in range(model.n_layers) for name in aliases(str(layer)) if name in cache]
    acts = model.capture(ids, names)
    untested = {site.split(".")[0] for site in set(model.sites) - set(map(unalias, names))}
    assert untested == ({"rot_q", "rot_k"} if key == "gpt2" else set())  # the bridge has these only with RoPE
    for name in names:
        site = unalias(name)
        assert acts[name] is acts[site]
        assert_near(real_part(acts, site, 0), single({site: cache[name]}, site), 1e-4)


@pytest.mark.parametrize("family", [*MORE_FAMILIES, "bert"])
def test_an_alias_holds_what_transformer_lens_has_there_or_is_refused(family):
    module = tiny_module(family, attention="eager")
    with torch.no_grad():
        _, cache = bridge_of(module).run_with_cache(torch.tensor(ROWS[:1]))
    model, names = interp.load(module), []
    # Where it does not compute attention itself, the bridge files the pattern as the scores too.
    for name in (name for name in aliases("1") if name in cache.cache_dict and "scores" not in name):
        try:
            names += [name] * len(model.resolve(name))
        except interp.InterpError:
            assert family == "bert" or unalias(name).split(".")[0] not in {site.split(".")[0] for site in model.sites}
    acts = model.capture(ROWS[0], [*model.sites, *names])
    for name in names:
        assert_near(acts[name].flatten(), cache[name].flatten())


def test_an_alias_before_a_post_norm_is_never_answered_with_the_value_after_it(tmp_path):
    from interp.interop.transformer_lens import to_cache

    model, name = tiny_model("gemma2"), "blocks.1.mlp.hook_out"
    assert model.resolve("blocks.*.attn.hook_out") == model.resolve("model.layers.*.self_attn.o_proj")
    for index, site in enumerate(("mlp_out.1", name)):
        acts = model.capture(ROWS[0], site)
        store = interp.capture(model, [{"text": ROWS[0]}], site, out=tmp_path / str(index))
        for held in (acts, to_cache(acts, model), store[0]):
            if site == name:
                assert_near(held[name].flatten(), model.capture(ROWS[0], "model.layers.1.mlp")[name].flatten())
            else:
                with pytest.raises(interp.InterpError):
                    held[name]


def test_patterns_equal_the_models_own_eager_attention(tiny):
    eager = tiny_module(tiny.module.config.model_type, attention="eager")
    expected = eager(torch.tensor(ROWS[:1]), output_attentions=True).attentions
    assert_near(tiny.capture(ROWS[0], "pattern.*").stack("pattern"), torch.stack(expected).detach())


def test_capturing_everything_leaves_the_logits_bit_identical(real):
    ids = torch.tensor([real.tokenize(IOI)[0].ids])
    with torch.no_grad():
        assert torch.equal(real.capture(ids, real.sites)["logits"], real.module(ids).logits)


def test_zeroing_any_listed_site_moves_the_logits(real):
    clean = real.capture(SHORT, "logits", at=-1)["logits"]
    kinds = {site.split(".")[0]: site for site in real.sites if site.endswith(".3") or "." not in site}
    assert kinds.keys() == {site.split(".")[0] for site in real.sites}
    for site in kinds.values():
        with real.edit(interp.Ablate(site)):
            assert (real.capture(SHORT, "logits", at=-1)["logits"] - clean).abs().max() > 1e-2, site


def test_zeroing_a_site_matters_in_every_layer(tiny):
    clean = tiny.capture(ROWS, "logits")["logits"]
    for site in tiny.sites:
        with tiny.edit(interp.Ablate(site)):
            assert not torch.allclose(tiny.capture(ROWS, "logits")["logits"], clean, atol=1e-3), site


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resid_psot.1", "Did you mean 'resid_post.1'"),
        ("blocks.1.hook_resid_psot", "Did you mean 'blocks.1.hook_resid_post'"),
        ("resid_post", "kind.layer"),
        ("1.2", "'z.1.2'"),
        ("L1H2", "'z.1.2'"),
        ("attn_output", "Did you mean 'attn_out'"),
        ("resid", "'resid_pre' or .*'resid_post'"),
        ("resid_post.3", "layers 0 to 2"),
        ("resid_post.1.0", "has no heads"),
        ("z.1.4", "heads 0 to 3"),
        ("logits.1", "has no layer"),
        ("nothing.*", "neither a site nor a module"),
        (lambda name: False, "A site is a name"),
    ],
)
def test_a_wrong_site_among_valid_ones_is_an_error(tiny, name, message):
    with pytest.raises(interp.InterpError, match=message):
        tiny.capture(ROWS, ["resid_post.0", name])
    with pytest.raises(interp.InterpError, match=message):
        tiny.edit(interp.Ablate(name))


def test_sites_a_family_lacks_are_refused_with_the_reason():
    with pytest.raises(interp.InterpError, match="parallel"):
        tiny_model("gpt_neox").capture(ROWS, "resid_mid.0")
    with pytest.raises(interp.InterpError, match="rotates"):
        tiny_model("llama").capture(ROWS, "pos_embed")
    sequential = tiny_model("gpt_neox", use_parallel_residual=False)
    assert "resid_mid.0" in sequential.sites
    assert all(check.passed for check in sequential.check())


@pytest.mark.real
def test_a_key_head_past_the_groups_explains_grouping():
    with pytest.raises(interp.InterpError, match=r"9 query heads share 3 key/value heads.*'k\.4\.1'"):
        real_model("smollm2").capture(SHORT, "k.4.5")


def test_a_site_with_a_head_is_that_slice_of_the_layer(tiny):
    whole = tiny.capture(ROWS, ["z.1", "k.1", "pattern.1"])
    one = tiny.capture(ROWS, ["z.1.3", "k.1.1", "pattern.1.3"])
    assert torch.equal(one["z.1.3"], whole["z.1"][:, :, 3])
    assert torch.equal(one["k.1.1"], whole["k.1.1"])
    assert_near(one["pattern.1.3"], whole["pattern.1"][:, 3])
    with pytest.raises(interp.InterpError, match="was not captured"):
        one["z.1"]


def test_a_site_asked_for_under_several_names_is_found_under_each(tiny):
    names = ["resid_post.*", "resid_post.-1", "blocks.2.hook_resid_post"]
    acts = tiny.capture(ROWS, names)
    assert acts[names[1]] is acts[names[2]] is acts["resid_post.2"]


def test_module_paths_are_sites():
    model = tiny_model("gpt2")
    acts = model.capture(ROWS, ["transformer.h.*.mlp", "module:transformer.h.0.attn", "lm_head", "logits"], at=-1)
    named = model.capture(ROWS, ["mlp_out.2", "attn_out.0"], at=-1)
    assert torch.equal(acts["transformer.h.2.mlp"], named["mlp_out.2"])
    assert torch.equal(acts["transformer.h.0.attn"], named["attn_out.0"])
    assert torch.equal(acts["lm_head"], acts["logits"])
    with pytest.raises(interp.InterpError, match="never came through"):
        model.capture(ROWS, "transformer.h")


def test_blocks_that_are_not_understood_keep_their_stream_and_say_what_is_missing():
    module = tiny_module("opt", do_layer_norm_before=False)
    model = interp.load(module)
    acts = model.capture(ROWS, ["resid_post.0", "model.decoder.layers.0.fc1"])
    assert acts["model.decoder.layers.0.fc1"].shape == (3, 7, 48)
    expected = module(torch.tensor(ROWS[1:2]), output_hidden_states=True).hidden_states[1].detach()
    assert_near(acts["resid_post.0"][1:2, :3], expected)
    for refused in (lambda: model.capture(ROWS, "z.0"), lambda: interp.trace(model, ROWS[0], "acc")):
        with pytest.raises(interp.InterpError, match="not its input plus what its branches add"):
            refused()


def test_a_head_counted_from_the_end_is_not_taken_for_a_layer():
    acts = tiny_model("gpt2").capture(ROWS, ["z.1", "resid_post.2"], at=-1)  # 3 layers, and 4 heads
    assert torch.equal(acts["z.1.-1"], acts["z.1"][:, 3])
    assert torch.equal(acts["z.-2.0"], acts["z.1"][:, 0])
    assert "resid_post.-1" in acts
    assert "resid_post.-4" not in acts


def test_a_layer_and_a_module_path_are_given_for_use_outside():
    model = tiny_model("llama")
    last = len(model.module.model.layers) - 1
    assert (model.layer(-1), model.layer(0)) == (last, 0)
    assert model.module_path("resid_post.-1") == f"model.layers.{last}"
    assert model.module_path("blocks.0.hook_mlp_out") in ("model.layers.0.mlp", "model.layers.0.mlp.down_proj")
    with pytest.raises(interp.InterpError, match="layers 0 to"):
        model.layer(last + 1)
    for site in ("z.0", "resid_post.*"):
        with pytest.raises(interp.InterpError, match="one block's or one MLP's output"):
            model.module_path(site)
