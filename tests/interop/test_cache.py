"""Expected values come from the same methods of a cache that TransformerLens made."""

from functools import cache

import pytest
import torch
from transformer_lens import ActivationCache

import interp
from interp.interop.transformer_lens import to_cache
from tests.interop.peers import TEXTS, bridge, raw
from tests.models import FAMILIES, ROWS, assert_near, random_vector

IDS = torch.tensor([ROWS[0][:5], ROWS[2]])


@cache
def caches(family, compatible=False):
    with torch.no_grad():
        _, theirs = bridge(family, compatible=compatible).run_with_cache(IDS)
    return to_cache(raw(family).capture(IDS, raw(family).sites), raw(family)), theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_lookups_and_decompositions_equal_transformer_lenss(family):
    ours, theirs = caches(family)
    assert isinstance(ours, ActivationCache)
    for key in [("z", 1), ("resid_post", -1), ("pattern", 0), ("post", 2), "embed", "k1", "blocks.1.hook_in"]:
        assert_near(ours[key], theirs[key])
    for key in [("scale", 1, "ln1"), ("scale", 1, "ln2"), "ln_final.hook_scale"]:
        assert_near(ours[key], theirs[key])
    calls = [
        ("decompose_resid", {}),
        ("decompose_resid", {"layer": 1, "mlp_input": True, "apply_ln": True}),
        ("accumulated_resid", {"incl_mid": True, "pos_slice": -1}),
        ("stack_head_results", {"incl_remainder": True}),
        ("stack_neuron_results", {"layer": 2, "pos_slice": [0, 3], "incl_remainder": True}),
        ("get_full_resid_decomposition", {}),
        ("get_full_resid_decomposition", {"layer": 1, "mlp_input": True, "expand_neurons": False}),
        ("get_full_resid_decomposition", {"apply_ln": True, "project_output_onto": random_vector(32)}),
    ]
    for method, options in calls:
        (got, labels), (expected, names) = (getattr(c, method)(**options, return_labels=True) for c in (ours, theirs))
        assert labels == names
        assert_near(got, expected.detach())
    one = ours.apply_slice_to_batch_dim(1)
    assert_near(one.stack_head_results(apply_ln=True), theirs.stack_head_results(apply_ln=True)[:, 1].detach())


@pytest.mark.parametrize("family", FAMILIES)
def test_attribution_and_the_lens_equal_those_of_compatibility_mode(family):
    ours, theirs = caches(family, compatible=True)
    tokens = {"tokens": torch.tensor([3, 8]), "incorrect_tokens": torch.tensor([9, 4]), "pos_slice": -1}
    got, expected = (c.logit_attrs(c.decompose_resid(pos_slice=-1), **tokens) for c in (ours, theirs))
    assert_near(got, expected.detach())
    lens = ours.accumulated_resid(apply_ln=True)
    assert_near(lens, theirs.accumulated_resid(apply_ln=True).detach())
    assert_near(lens[-1] @ ours.model.W_U + ours.model.b_U, raw(family).module(IDS).logits.detach())


def test_padding_is_never_read_as_a_number():
    model, sites = raw(), ["resid_post.1", "pattern.1"]
    with pytest.raises(interp.InterpError, match="pos_slice=-1 would read padding"):
        to_cache(model.capture(TEXTS, sites), model)
    padded = to_cache(model.capture(TEXTS, sites), model, allow_padding=True)
    last = to_cache(model.capture(TEXTS, sites, at=-1), model)
    _, theirs = bridge().run_with_cache(TEXTS[1])
    assert padded["resid_post", 1][1, 3:].isnan().all()
    assert padded["pattern", 1][1, :, 3:].isnan().all()
    assert_near(padded["pattern", 1][1, :, :3, :3], theirs["pattern", 1][0])
    assert_near(last["resid_post", 1][1], theirs["resid_post", 1][0, -1:])
    assert_near(last["pattern", 1][1, :, :, :3], theirs["pattern", 1][0, :, -1:])


def test_a_decomposition_that_would_not_add_up_is_refused():
    model = raw()
    with pytest.raises(interp.InterpError, match="capture 'embed' too"):
        to_cache(model.capture(IDS, ["attn_out.*", "mlp_out.*"]), model).decompose_resid()
    with model.edit(interp.Add("resid_post.0", random_vector(32))):
        steered = to_cache(model.capture(IDS, model.sites), model)
    with pytest.raises(interp.InterpError, match="would not add up"):
        steered.decompose_resid()
    with model.edit(interp.Ablate("z.0.1")):
        ablated = to_cache(model.capture(IDS, model.sites), model)
    assert_near(ablated.get_full_resid_decomposition().sum(0), ablated["resid_post", -1])


def test_a_capture_that_has_no_such_form_is_refused():
    model = raw()
    for acts, message in [
        (model.capture(IDS, "z.1.2"), "one head"),
        (model.capture(IDS, "resid_post.1", pool="mean"), "pooling"),
        (raw("llama").capture(IDS, "z.1"), "this very model"),
    ]:
        with pytest.raises(interp.InterpError, match=message):
            to_cache(acts, model)
