import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.engine.runtime.passes import plan_batches
from tests.models import IOI, ROWS, SHORT, VOCAB, assert_near, footprint, random_vector, tiny_model
from tests.plain_hooks import plain_sites, real_part, single


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_a_batch_equals_its_prompts_run_one_by_one(tiny, attention, batch_size):
    tiny.module.set_attn_implementation(attention)
    acts = tiny.capture(ROWS, tiny.sites, batch_size=batch_size)
    assert acts.mask.sum(1).tolist() == [7, 3, 5]
    for row, ids in enumerate(ROWS):
        expected = plain_sites(tiny.module, ids)
        for site in acts:
            assert_near(real_part(acts, site, row), single(expected, site))
    assert not acts["resid_post.1"][~acts.mask].any()
    assert not acts["pattern.1"][1, :, 3:].any()
    assert_near(acts["scores.1"][1, :, :3].softmax(-1), acts["pattern.1"][1, :, :3])


def test_real_batches_equal_single_prompts(real):
    batch = real.capture([SHORT, IOI], real.sites)
    # Rounding differs with the batch's shape, and Pythia's scores of 1e5 magnify it.
    tolerance = 2e-2 if "pythia" in real.name else 1e-4
    for row, text in enumerate([SHORT, IOI]):
        alone = real.capture(text, real.sites)
        for site in batch:
            assert_near(real_part(batch, site, row), real_part(alone, site, 0), tolerance)


@pytest.mark.real
def test_in_float64_pythias_batch_is_exact():
    model = interp.load("EleutherAI/pythia-160m", dtype="float64", device="cpu")
    batch, alone = model.capture([SHORT, IOI], model.sites), model.capture(SHORT, model.sites)
    for site in batch:
        assert_near(real_part(batch, site, 0), real_part(alone, site, 0), 1e-9)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_last_position_is_a_real_token_whatever_the_padding(gpt2, side):
    rows = [gpt2.tokenizer(text).input_ids for text in (SHORT, IOI)]
    gap = len(rows[1]) - len(rows[0])
    pad = (lambda row, fill: [fill] * gap + row) if side == "left" else (lambda row, fill: row + [fill] * gap)
    ids, mask = torch.tensor([pad(rows[0], 50256), rows[1]]), torch.tensor([pad([1] * 5, 0), [1] * 14])
    with torch.no_grad():
        expected = torch.stack([gpt2.module(torch.tensor([row])).logits[0, -1] for row in rows])
    for inputs in ([SHORT, IOI], rows, {"input_ids": ids, "attention_mask": mask}):
        assert_near(gpt2.capture(inputs, "logits", at=-1)["logits"], expected, 1e-5)
    with pytest.raises(interp.InterpError, match=f"padded on the {side}.*attention_mask"):
        gpt2.capture(ids, "logits", at=-1)
    with pytest.raises(interp.InterpError, match=f"9 of the padding token 50256 on the {side}"):
        gpt2.capture(ids[0], "embed")


def test_an_integer_drops_the_position_axis_and_a_list_keeps_it(tiny):
    sites = ["resid_post.1", "z.1", "pattern.1", "scores.2.1", "logits"]
    whole, last, two = (tiny.capture(ROWS, sites, at=at) for at in (None, -1, [-1, 1]))
    assert last["pattern.1"].shape == (3, 4, 7)
    assert two["pattern.1"].shape == (3, 4, 2, 7)
    for row, ids in enumerate(ROWS):
        for site in sites:
            axis = 1 if site == "pattern.1" else 0
            expected = whole[site][row].index_select(axis, torch.tensor([len(ids) - 1, 1])).clamp(min=-99)
            assert_near(two[site][row].clamp(min=-99), expected)
            assert_near(last[site][row].clamp(min=-99), expected.select(axis, 0))


@pytest.mark.parametrize("at", [3, -4, [0, 5]])
def test_a_position_past_any_prompt_is_an_error(tiny, at):
    with pytest.raises(interp.InterpError, match=r"out of range: the prompt '\[61, 7, 30\]' has 3 tokens"):
        tiny.capture(ROWS, "resid_post.0", at=at)


def test_a_span_means_the_same_role_across_templates(gpt2):
    texts = [IOI, "Then Mary and John argued, and Johnathan Smithers said to"]
    spans = [{"S2": (38, 42), "IO": (5, 9)}, {"S2": (31, 49), "IO": (5, 9)}]
    prompts = [interp.Prompt(text, spans=span) for text, span in zip(texts, spans, strict=True)]
    whole = gpt2.capture(prompts, "resid_post.2")
    assert whole.tokens[1][7:12] == [" John", "athan", " Sm", "ither", "s"]
    assert_near(gpt2.capture(prompts, "resid_post.2", at="IO")["resid_post.2"], whole["resid_post.2"][:, 1])
    last = gpt2.capture(prompts, "resid_post.2", at="S2[-1]")["resid_post.2"]
    assert_near(last, whole["resid_post.2"][[0, 1], [9, 11]])
    ragged = gpt2.capture(prompts, ["resid_post.2", "logits"], at=["S2"])
    assert ragged.mask.tolist() == [[True] + [False] * 4, [True] * 5]
    assert_near(ragged["resid_post.2"][1], whole["resid_post.2"][1, 7:12])
    with pytest.raises(interp.InterpError, match="is 5 tokens"):
        gpt2.capture(prompts, "resid_post.2", at="S2")
    with pytest.raises(interp.InterpError, match="no span 'S1'"):
        gpt2.capture(prompts, "resid_post.2", at="S1")


def test_the_pass_stops_right_after_the_last_site():
    model = tiny_model("gpt2")
    ran = []
    for name in ("transformer.h.1.attn", "transformer.h.1.mlp", "transformer.h.2", "lm_head"):
        model.module.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: ran.append(name))
    assert list(model.capture(ROWS, ["z.1", "resid_pre.0"])) == ["z.1", "resid_pre.0"]
    assert ran == ["transformer.h.1.attn"]
    assert model.capture(ROWS, "resid_post.1")["resid_post.1"].any()  # the layer it stops at is included
    assert "transformer.h.2" not in ran


def test_only_the_rows_asked_for_are_unembedded(tiny):
    shapes = []
    tiny.module.lm_head.register_forward_hook(lambda _, args, output: shapes.append(output.shape))
    tiny.capture(ROWS, "logits", at=-1)
    assert shapes == [(3, 1, VOCAB)]


def test_one_attention_row_at_4k_tokens_never_builds_a_pattern():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model = tiny_model("llama", max_position_embeddings=4096)
    ids = [index * 7 % VOCAB for index in range(4096)]
    with Largest() as largest:
        row = model.capture(ids, "pattern.2.3", at=-1)["pattern.2.3"]
    assert largest.size <= 4096 * 48
    parts = model.capture(ids, ["rot_q.2.3", "rot_k.2.1"])
    assert_near(row[0], (parts["rot_k.2.1"][0] @ parts["rot_q.2.3"][0, -1] / 8**0.5).softmax(0))


def test_captures_are_detached_copies(tiny):
    with tiny.edit(interp.Apply("resid_pre.1", lambda x: x.mul_(0))):
        acts = tiny.capture(ROWS[0], ["resid_post.0", "resid_pre.1"])
    assert not acts["resid_pre.1"].any()
    assert torch.equal(acts["resid_post.0"], plain_sites(tiny.module, ROWS[0])["resid_post.0"])
    assert not acts["resid_post.0"].requires_grad


@pytest.mark.parametrize("at", [None, 1, [2, 0]])
def test_gradients_equal_finite_differences_at_every_site(tiny, at, monkeypatch):
    def rms_norm(norm, x):  # Llama's own rounds to float32, which would drown the differences
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaRMSNorm.forward", rms_norm)
    tiny.module.double()
    before = footprint(tiny.module)
    readout = random_vector(3, 7, VOCAB).double()

    def metric(logits):
        return (logits * (readout if at is None else readout[:, at])).sum()

    sites = [site for site in tiny.sites if site.endswith((".1", "embed", "norm"))] + ["z.0.1"]
    acts = tiny.capture(ROWS, [*sites, "logits"], at=at, grad=True)
    metric(acts["logits"]).backward()
    assert footprint(tiny.module) == before
    for site in sites:
        step = random_vector(*acts[site].shape, seed=1).double()
        if site.startswith("pattern"):
            step = step * (acts[site].detach() > 0)
        ends = []
        for size in (1e-6, -1e-6):
            with tiny.edit(interp.Add(site, step, size, at=at)):
                ends.append(metric(tiny.capture(ROWS, "logits", at=at)["logits"]))
        assert (acts[site].grad * step).sum().item() == pytest.approx(
            (ends[0] - ends[1]).item() / 2e-6, rel=1e-5, abs=1e-5
        ), site


def test_gradients_reach_an_edits_vector(tiny):
    vector = torch.zeros(32, requires_grad=True)
    with tiny.edit(interp.Add("resid_post.0", vector)):
        acts = tiny.capture(ROWS, ["resid_post.0", "logits"], grad=True)
    acts["logits"][..., 5].sum().backward()
    assert_near(vector.grad, acts["resid_post.0"].grad.sum((0, 1)))


def test_batches_respect_the_budget_and_waste_little_padding():
    lengths = torch.randint(1, 600, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    batches = plan_batches(lengths, torch.device("cpu"), None, pad=True)
    assert sorted(index for batch in batches for index in batch) == list(range(200))
    sizes = [len(batch) * max(lengths[index] for index in batch) for batch in batches]
    assert max(sizes) <= 2048
    assert sum(sizes) < 1.05 * sum(lengths)


def test_any_module_works_by_path():
    module = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.LSTM(6, 3, batch_first=True))
    model, x = interp.load(module), random_vector(2, 5, 4)
    acts = model.capture(x, ["1", "2"], at=-1)
    assert module.training
    with torch.no_grad():
        assert torch.equal(acts["1"], module[0](x)[:, -1])
        assert torch.equal(acts["2"], module.eval()(x)[0][:, -1])
        with model.edit(interp.Replace("0", torch.ones(6))), model.watch("2") as seen:
            edited = module(x)[0]
        assert torch.equal(edited, module[2](torch.ones(2, 5, 6))[0])
        assert torch.equal(seen["2"], edited)


def test_a_module_that_runs_twice_is_refused():
    shared = nn.ReLU()
    model = interp.load(nn.Sequential(shared, nn.Linear(2, 2), shared))
    with pytest.raises(interp.InterpError, match="more than once"):
        model.capture(torch.ones(1, 2), "0")
    with pytest.raises(interp.InterpError, match="more than once"), model.watch("0"):
        model.module(torch.ones(1, 2))
