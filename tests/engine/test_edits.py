from dataclasses import dataclass

import pytest
import torch

import interp
from interp.engine import Attend
from tests.models import IOI, ROWS, SHORT, assert_near, footprint, random_vector, tiny_model

IDS = torch.tensor(ROWS[:1])


def logits(model, inputs=ROWS):
    return model.capture(inputs, "logits")["logits"]


def test_an_edit_equals_a_plain_hook_in_our_calls_and_the_users(tiny):
    vector = random_vector(32)
    with torch.no_grad():
        with tiny.architecture.blocks[1].register_forward_hook(lambda _, args, output: output + 2 * vector):
            expected = tiny.module(IDS).logits
        with tiny.edit(interp.Add("resid_post.1", vector, 2.0)):
            assert_near(logits(tiny, IDS), expected)
            assert_near(tiny.module(IDS).logits, expected)
        for shape in ((1, 32), (1, 1, 32)):
            assert_near(_run(tiny, IDS, interp.Add("resid_post.1", 2 * vector.view(shape))), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_edit_of_resid_mid_reaches_the_skip_connection(family):
    model, vector = tiny_model(family), random_vector(32)
    with model.edit(interp.Add("attn_out.1", vector)):
        expected = logits(model)
    with model.edit(interp.Add("resid_mid.1", vector)):
        assert_near(logits(model), expected)


def test_an_edit_of_mlp_in_reaches_only_the_mlp():
    model = tiny_model("gpt2")
    clean = model.capture(IDS, ["resid_mid.1", "mlp_out.1"])
    with model.edit(interp.Ablate("mlp_in.1")):
        acts = model.capture(IDS, ["resid_mid.1", "mlp_out.1", "resid_post.1"])
    assert not torch.allclose(acts["mlp_out.1"], clean["mlp_out.1"])
    assert torch.equal(acts["resid_mid.1"], clean["resid_mid.1"])
    assert_near(acts["resid_post.1"], clean["resid_mid.1"] + acts["mlp_out.1"])


def test_the_models_own_hidden_states_show_an_edit(tiny):
    tiny.module(IDS, output_hidden_states=True)  # this leaves transformers' collecting hooks on the blocks
    with tiny.edit(interp.Ablate("resid_post.0")):
        assert not tiny.module(IDS, output_hidden_states=True).hidden_states[1].any()


def test_a_site_is_read_and_written_on_the_same_side_of_the_users_hook(tiny):
    tiny.architecture.blocks[1].register_forward_hook(lambda _, args, output: output + random_vector(32))
    assert_near(_run(tiny, ROWS, interp.Replace("resid_post.1", tiny.capture(ROWS, "resid_post.1"))), logits(tiny))


def test_a_function_of_the_logits_sees_every_position(tiny):
    with tiny.edit(interp.Apply("logits", lambda x: x.index_fill(1, torch.tensor([x.shape[1] - 1]), 0))):
        assert tiny.capture(IDS, "logits", at=2)["logits"].any()


def test_one_heads_capture_is_not_taken_for_a_layers(tiny):
    ids = ROWS[0][:4]  # as many tokens as heads
    with pytest.raises(interp.InterpError, match="could count heads or positions"):
        _run(tiny, ids, interp.Replace("z.1", tiny.capture(ids, "z.1.2")["z.1.2"], heads=[2]))


def test_an_edit_that_no_pass_comes_through_is_an_error():
    model = tiny_model("gpt2")
    with pytest.raises(interp.InterpError, match="never came through"):
        _run(model, ROWS, interp.Ablate("transformer.h"))
    with pytest.raises(interp.InterpError, match="not its `forward`"), model.edit(interp.Ablate("logits")):
        model.module.forward(IDS)
    layer = interp.load(torch.nn.TransformerEncoderLayer(8, 2, 8))  # it uses out_proj's weights, not its forward
    with pytest.raises(interp.InterpError, match="never came through"), layer.edit(interp.Ablate("self_attn.out_proj")):
        layer.module(random_vector(2, 3, 8))


def test_edits_apply_outermost_first_and_captures_see_them(tiny):
    add, double = interp.Add("z.1", 1.0), interp.Apply("z.1", lambda x: 2 * x)
    clean = tiny.capture(IDS, "z.1")["z.1"]
    with tiny.watch("z.1") as seen, tiny.edit(add), tiny.edit(double):
        acts = tiny.capture(IDS, "z.1")
        tiny.module(IDS)
    assert acts.edits == (add, double)
    assert_near(acts["z.1"], 2 * (clean + 1))
    assert_near(seen["z.1"], 2 * (clean + 1))
    with tiny.edit(double, add):
        assert_near(tiny.capture(IDS, "z.1")["z.1"], 2 * clean + 1)


@pytest.mark.parametrize("kind", ["q", "k", "v", "rot_q", "rot_k", "z"])
def test_patching_one_head_changes_only_that_head_or_its_group(real, kind):
    donor, sites = real.capture("A small dog ran home", f"{kind}.4"), ["q.4", "k.4", "v.4", "z.4"]
    clean = real.capture(SHORT, sites)
    with real.edit(interp.Replace(f"{kind}.4.1", donor)):
        patched = real.capture(SHORT, sites)
    changed = {site: (patched[site] != clean[site]).any(-1)[0].any(0).nonzero().flatten().tolist() for site in sites}
    group = real.n_heads // real.n_kv_heads if kind in ("k", "v", "rot_k") else 1
    assert changed.pop("z.4") == list(range(group, 2 * group))
    assert changed == {site: [1] if site == f"{kind}.4" else [] for site in changed}


def test_heads_and_positions_narrow_an_edit(tiny):
    clean = tiny.capture(ROWS, "z.0")["z.0"]
    with tiny.edit(interp.Ablate("z.0", heads=[0, 2], at=[-1, 0])):
        edited = tiny.capture(ROWS, "z.0")["z.0"]
    for row, ids in enumerate(ROWS):
        clean[row, 0, ::2] = clean[row, len(ids) - 1, ::2] = 0
    assert torch.equal(edited, clean)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("at", [None, -1, [2, 0]])
def test_a_capture_can_be_patched_back_in_at_every_site(tiny, at, batch_size):
    others = [[(token + 11) % 97 for token in row] for row in ROWS]
    for site in [site for site in tiny.sites if site.endswith((".1", "embed", "norm", "logits"))] + ["pattern.1.2"]:
        donor = tiny.capture(others, site, at=at)
        for value in (donor, donor[site], tiny.capture(others, site)):
            with tiny.edit(interp.Replace(site, value, at=at)):
                patched = tiny.capture(ROWS, site, at=at, batch_size=batch_size)[site]
            assert_near(patched.clamp(min=-99), donor[site].clamp(min=-99), 1e-6)


def test_patching_the_whole_stream_gives_the_donors_logits(tiny):
    others = [row[::-1] for row in ROWS]
    expected = logits(tiny, others)
    with tiny.edit(interp.Replace("resid_pre.1", tiny.capture(others, "resid_pre.1"))):
        assert_near(logits(tiny), expected)


def test_patching_between_prompts_of_different_lengths_is_refused(gpt2):
    donor = gpt2.capture(SHORT, "resid_post.3")
    with pytest.raises(interp.InterpError, match=r"(?s)14 tokens here and 5.*' France'.*' Mary'"):
        _run(gpt2, IOI, interp.Replace("resid_post.3", donor, at=1))
    with pytest.raises(interp.InterpError, match="5 positions, but the longest prompt has 14"):
        _run(gpt2, IOI, interp.Replace("resid_post.3", donor["resid_post.3"]))
    swapped = gpt2.capture([SHORT, IOI], "resid_post.3")["resid_post.3"]
    with pytest.raises(interp.InterpError, match="captured on a shorter prompt"):
        _run(gpt2, [IOI, SHORT], interp.Replace("resid_post.3", swapped))
    last = gpt2.capture(SHORT, "resid_post.11", at=-1)
    patched = _run(gpt2, IOI, interp.Replace("resid_post.11", last, at=-1))
    assert_near(patched[0, -1], logits(gpt2, SHORT)[0, -1])


def _run(model, inputs, edit):
    with model.edit(edit):
        return logits(model, inputs)


def test_an_edit_cannot_make_a_head_see_the_future_or_padding(tiny):
    with tiny.edit(interp.Ablate("scores.0")):
        assert_near(tiny.capture(ROWS, "pattern.0.0", at=1)["pattern.0.0"], torch.tensor([[0.5] * 2 + [0] * 5] * 3))
    with tiny.edit(interp.Add("pattern.0", 0.1)):
        assert_near(logits(tiny)[1:2, :3], logits(tiny, ROWS[1]))


def test_ablating_directions_leaves_the_rest(tiny):
    directions, clean = random_vector(2, 32), tiny.capture(IDS, "resid_post.0")["resid_post.0"]
    with tiny.edit(interp.Ablate("resid_post.0", directions)):
        edited = tiny.capture(IDS, "resid_post.0")["resid_post.0"]
    basis = torch.linalg.qr(directions.T).Q
    assert_near(edited, clean - clean @ basis @ basis.T)


def test_a_function_never_sees_padding(tiny):
    def zero_last(x):
        x[:, -1] = 0

    assert_near(
        _run(tiny, ROWS, interp.Apply("mlp_out.0", zero_last)), _run(tiny, ROWS, interp.Ablate("mlp_out.0", at=-1))
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: interp.Add("resid_post.0", torch.ones(31)), r"shape \[31\] does not fit"),
        (lambda: interp.Add("resid_post.0", torch.ones(7, 32)), "first axis counts prompts"),
        (lambda: interp.Add("resid_post.0", torch.full((32,), torch.nan)), "NaN"),
        (lambda: interp.Add("resid_post.0", 1.0, at=5), "out of range"),
        (lambda: interp.Add("resid_post.0", 1.0, at=-1, tokens="generated"), "can never act"),
        (lambda: interp.Ablate("resid_post.0", heads=[1]), "has no heads"),
        (lambda: interp.Ablate("z.0", tokens="new"), "'all', 'prompt' or 'generated'"),
        (lambda: interp.Apply("z.0", lambda x: x[0]), "was given"),
        (lambda: interp.Apply("z.0", lambda x: None), "returned nothing and changed nothing"),
        (lambda: lambda x: x, r"Apply\(site, function\)"),
    ],
)
def test_an_edit_that_cannot_be_right_is_refused(tiny, make, message):
    with pytest.raises(interp.InterpError, match=message):
        _run(tiny, ROWS, make())


def test_an_edit_that_would_silently_do_nothing_is_reported(tiny):
    with pytest.warns(interp.InterpWarning, match="only as `with"):
        tiny.edit(interp.Ablate("z.0"))
    with pytest.raises(AttributeError):
        interp.Ablate("z.0").sight = "z.1"
    with pytest.raises(interp.InterpError, match="no effect at position 9"), tiny.edit(interp.Ablate("z.0", at=9)):
        tiny.module(IDS)
    with pytest.raises(interp.InterpError, match="never came through 'embed'"), tiny.edit(interp.Ablate("embed")):
        tiny.module(inputs_embeds=random_vector(1, 3, 32))
    with pytest.raises(interp.InterpError, match="loss would not see"), tiny.edit(interp.Ablate("logits")):
        tiny.module(IDS, labels=IDS)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["capture", "generate", "forward", "own generate", "backward"])
@pytest.mark.parametrize("site", ["resid_post.1", "pattern.1"])
def test_an_exception_surfaces_and_leaves_nothing_behind(tiny, error, call, site):
    def fail(_):
        raise error("from the edit")

    def fail_later(x):
        x.register_hook(fail)
        return x

    calls = {
        "capture": lambda: tiny.capture(ROWS, ["pattern.0", "logits"], at=-1),
        "generate": lambda: tiny.generate(ROWS, capture="rot_k.2"),
        "forward": lambda: tiny.module(IDS),
        "own generate": lambda: tiny.module.generate(IDS, max_new_tokens=2),
        "backward": lambda: tiny.capture(IDS, ["embed", "logits"], grad=True)["logits"].sum().backward(),
    }
    tiny.architecture.blocks[2].train()
    before, clean = footprint(tiny.module), logits(tiny)
    edit = interp.Apply(site, fail_later if call == "backward" else fail)
    with pytest.raises(error, match="from the edit"), tiny.watch("scores.2"), tiny.edit(edit):
        calls[call]()
    assert footprint(tiny.module) == before
    assert torch.equal(logits(tiny), clean)


def test_every_verb_leaves_the_model_as_it_was(tiny):
    tiny.module.train()
    before, weights = footprint(tiny.module), {k: v.clone() for k, v in tiny.module.state_dict().items()}
    model = interp.load(tiny.module)
    first = model.capture(ROWS, model.sites)
    with model.edit(interp.Ablate("pattern.*")), model.watch("z.0"):
        model.generate(ROWS, capture="pattern.1", max_new_tokens=2)
    for name in ("acc", "lens", "attribution"):
        interp.trace(model, ROWS, name)
    assert footprint(tiny.module) == before
    assert all(torch.equal(weights[name], weight) for name, weight in tiny.module.state_dict().items())
    assert torch.equal(model.capture(ROWS, "logits")["logits"], first["logits"])  # so dropout was off


def test_two_handles_on_one_module_know_each_others_edits(tiny):
    other, edit = interp.load(tiny.module), interp.Ablate("z.0", at=-1)
    with tiny.edit(edit):
        assert other.edits == [edit]
        assert not other.capture(ROWS, "z.0", at=-1)["z.0"].any()


def test_an_object_can_supply_edits(tiny):
    class Knockout:
        def edits(self, model):
            return [interp.Ablate(f"z.{layer}.0") for layer in range(model.n_layers)]

    assert torch.equal(_run(tiny, ROWS, Knockout()), _run(tiny, ROWS, interp.Ablate("z.*.0")))


def test_another_attention_kernel_can_stand_in(tiny):
    @dataclass(frozen=True, eq=False, repr=False)
    class Uniform(Attend):
        def attend(self, query, key, value, scale, site, feed):
            seen = (feed.key_positions[:, None] <= feed.positions[..., None]) & (feed.key_positions[:, None] >= 0)
            weights = seen / seen.sum(-1, keepdim=True).clamp(min=1)
            return torch.einsum("bqk,bhkd->bqhd", weights, value.repeat_interleave(4 // value.shape[1], dim=1))

    assert_near(_run(tiny, ROWS, Uniform("z.1")), _run(tiny, ROWS, interp.Ablate("scores.1")))
    knockout = torch.ones(1, 1, 7, 7, dtype=torch.bool).tril()
    with tiny.edit(Uniform("z.1")):
        assert_near(tiny.module(IDS, attention_mask=knockout).logits.detach(), logits(tiny, IDS))
        knockout[..., 5, 2] = False
        for own in ({"attention_mask": knockout}, {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}):
            with pytest.raises(interp.InterpError, match="would ignore this call's own attention mask"):
                tiny.module(IDS, use_cache=False, **own)
    with tiny.edit(Uniform("z.1")), pytest.raises(interp.InterpError, match="replaces this layer's attention"):
        tiny.capture(ROWS, "pattern.1")
