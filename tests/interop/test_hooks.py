"""Expected values come from `model.edit` on a second, raw copy of the model."""

import pytest
import torch

import interp
from interp.interop.transformer_lens import to_hooks
from tests.interop.peers import TEXTS, bridge, random_sae, raw
from tests.models import FAMILIES, assert_near, random_vector

VECTOR = 3 * random_vector(32)


def assert_as_ours(family, peer, edit, side="right", **options):
    """Compares log-probabilities, which weight processing leaves alone, at every real token."""
    model = raw(family)
    plain = model.capture(TEXTS, "logits")
    with model.edit(edit):
        expected = model.capture(TEXTS, "logits")["logits"]
    assert (expected - plain["logits"]).abs().max() > 0.01
    with torch.no_grad():
        logits = peer.run_with_hooks(TEXTS, fwd_hooks=to_hooks(peer, edit, **options), padding_side=side)
    for row, ids in enumerate(plain.token_ids):
        real = logits[row, : len(ids)] if side == "right" else logits[row, -len(ids) :]
        assert_near(real.log_softmax(-1), expected[row, : len(ids)].log_softmax(-1))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_site_is_edited_as_in_the_engine_or_refused(family):
    refused = set()
    for site in [site for site in raw(family).sites if "." not in site or site.endswith(".1")]:
        edit = interp.Apply(site, lambda x: x.clamp(-0.3, 0.3), at=[1, -1])
        try:
            assert_as_ours(family, bridge(family), edit, "left", prompts=TEXTS)
        except interp.InterpError:
            refused.add(site)
    assert refused == {"mlp_in.1"} | ({"rot_q.1", "rot_k.1"} if family == "gpt2" else set())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "edit",
    [
        interp.Add("resid_post.1", VECTOR, at=-1),
        interp.Add("resid_post.*", random_vector(3, 32), at=0),
        interp.Ablate("z.1", heads=[0, 2], at=[1, -2]),
        interp.Replace("pattern.1.2", 0.3),
        interp.Replace("scores.0", 0.0, heads=[1]),
    ],
    ids=repr,
)
def test_positions_count_real_tokens_on_either_padding_side(edit, side):
    assert_as_ours("gpt2", bridge(), edit, side, prompts=TEXTS)


def test_a_capture_is_patched_in_and_spans_follow_the_bos():
    donors = [" a and a bird today", " it to", " to to to"]
    assert_as_ours("gpt2", bridge(), interp.Replace("z.1", raw().capture(donors, "z.1")), prompts=TEXTS)
    prompt = interp.Prompt(TEXTS[0], spans={"verb": (3, 7)})
    runs = [
        bridge().run_with_hooks(TEXTS[0], fwd_hooks=to_hooks(bridge(), interp.Ablate("z.0", at=at), prompts=prompt))
        for at in ("verb", 2)
    ]
    assert torch.equal(*runs)


def test_edits_that_treat_all_tokens_alike_need_no_prompts():
    sae = interp.attach_sae(raw(), random_sae())
    for edit in (interp.Add("resid_post.1", VECTOR), interp.Ablate("z.1.3"), sae.ablate(list(range(20)))):
        assert_as_ours("gpt2", bridge(), edit, "left")


def test_a_circuit_works_as_hooks():
    edit = interp.AblateEdges(["z.0.1->q.1.2", "mlp_out.0->logits"], replacement="zero")
    peer = bridge.__wrapped__()
    with pytest.raises(interp.InterpError, match="set_use_hook_mlp_in"):
        to_hooks(peer, edit, prompts=TEXTS)
    peer.set_use_hook_mlp_in(True)
    assert_as_ours("gpt2", peer, edit, prompts=TEXTS)
    with pytest.raises(interp.InterpError, match="cannot be combined"):
        to_hooks(peer, edit, interp.Ablate("attn_out.0"), prompts=TEXTS)


def test_a_hook_point_that_is_another_place_than_the_site_is_refused():
    """Gemma 2 caps its logits after `unembed.hook_out`."""
    with pytest.raises(interp.InterpError, match="does not do what an edit of 'logits' does"):
        to_hooks(bridge("gemma2"), interp.Ablate("logits"))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("where", [{"tokens": "generated"}, {"tokens": "prompt"}, {"at": -1}, {"at": 4}], ids=str)
@pytest.mark.filterwarnings("ignore:.*only generation can reach it")
def test_generation_steps_are_told_from_the_prompt(where, use_cache):
    model, peer, edit = raw(), bridge(), interp.Add("resid_post.1", VECTOR, **where)
    with model.edit(edit):
        expected = model.generate(TEXTS, max_new_tokens=4, capture="logits").activations["logits"]
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    with peer.hooks(to_hooks(peer, edit, prompts=TEXTS)):
        for _ in range(2):  # the hooks can be used again
            output = peer.generate(TEXTS, max_new_tokens=5, use_past_kv_cache=use_cache, **options)
            assert_near(torch.stack(output.logits[1:], 1), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_compatibility_mode_gives_the_same_output_or_a_refusal(family):
    peer = bridge(family, compatible=True)
    for edit in (
        interp.Add("resid_post.1", VECTOR),  # added once, though the hook point has two names
        interp.Add("resid_mid.1", VECTOR, at=-1),
        interp.Replace("attn_out.1", raw(family).capture(TEXTS[::-1], "attn_out.1", at=-1), at=-1),
        interp.Ablate("mlp_out.0"),
        interp.Ablate("mlp_post.0", at=1),
    ):
        assert_as_ours(family, peer, edit, prompts=TEXTS)
    for edit in (interp.Ablate("z.1.0"), interp.Ablate("resid_post.1", VECTOR), interp.Apply("embed", torch.relu)):
        with pytest.raises(interp.InterpError, match="processed=True"):
            to_hooks(peer, edit)
    by_hand = [("blocks.1.attn.hook_z", lambda z, hook: z * 0)]
    ours = to_hooks(peer, interp.Ablate("z.1"), processed=True)
    assert torch.equal(*(peer.run_with_hooks(TEXTS, fwd_hooks=hooks) for hooks in (by_hand, ours)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda: interp.Add("resid_post.1", VECTOR, at=-1),
        lambda: interp.Add("resid_post.1", VECTOR, tokens="generated"),
        lambda: interp.Add("resid_post.1", random_vector(3, 32)),
        lambda: interp.Replace("z.1", raw().capture(TEXTS, "z.1")),
        lambda: interp.attach_sae(raw(), random_sae()).splice(error=False, start=1),
    ],
)
def test_an_edit_that_tells_tokens_apart_needs_the_prompts(edit):
    with pytest.raises(interp.InterpError, match="prompts="):
        bridge().run_with_hooks(TEXTS, fwd_hooks=to_hooks(bridge(), edit()))


def test_a_pass_other_than_the_one_announced_is_refused():
    peer, edit = bridge(), interp.Add("resid_post.1", VECTOR, at=-1)
    hooks = to_hooks(peer, edit, prompts=TEXTS[0])
    for given, options, message in [
        (TEXTS[1], {}, "other tokens"),
        (TEXTS[0], {"prepend_bos": False}, "prepend_bos"),
        (torch.tensor([[7]]), {}, "attends to 1 tokens"),
        (random_vector(1, 10, 32), {"start_at_layer": 1}, "start_at_layer"),
        (TEXTS[0], {"remove_batch_dim": True}, "remove_batch_dim"),
    ]:
        peer.run_with_hooks(TEXTS[0], fwd_hooks=hooks)
        with pytest.raises(interp.InterpError, match=message):
            peer.run_with_hooks(given, fwd_hooks=hooks, **options)
    peer.run_with_hooks(
        TEXTS[0], fwd_hooks=to_hooks(peer, edit, prompts=TEXTS[0], prepend_bos=False), prepend_bos=False
    )
    with pytest.raises(interp.InterpError, match="out of range"):
        to_hooks(peer, interp.Ablate("z.0", at=-40), prompts=TEXTS)
    with pytest.warns(interp.InterpWarning, match="position 40"):
        to_hooks(peer, interp.Ablate("z.0", at=40), prompts=TEXTS)


@pytest.mark.parametrize("name", ["blocks.1.attn.hook_out", "blocks.1.mlp.hook_out"])
def test_an_edit_before_a_post_norm_acts_where_transformer_lens_has_that_name(name):
    peer, ids, vector = bridge("gemma2"), torch.tensor([[5, 9, 2]]), random_vector(32)
    edit, expected = interp.Add(name, vector), peer.run_with_hooks(ids, fwd_hooks=[(name, lambda x, hook: x + vector)])
    assert_near(peer.run_with_hooks(ids, fwd_hooks=to_hooks(peer, edit)), expected)
    for model in (raw("gemma2"), interp.load(peer)):
        with model.edit(edit):
            assert_near(model.capture(ids, "logits")["logits"], expected)
