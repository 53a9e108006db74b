import copy

import pytest
import torch
import transformers
from interp_kernels import dash_attention, dash_routing
from interp_kernels._dash_attention import summaries

import interp
from interp.analyzers.dash_attention import DashAttention, calibrate
from tests.models import VOCAB, assert_near, footprint, tiny_model

SPARSE = DashAttention(3.0, chunk_size=4, sigma=1.0)


def row(length, seed=0):
    return torch.randint(VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def with_reference_attention(module, layers):
    """A copy whose attention is the kernel's dense reference, put there by transformers alone."""

    def attend(attention, query, key, value, mask, scaling=None, **_):
        gamma, sigma = (3.0, 1.0) if attention.layer_idx in layers else (0.0, 1e6)
        zeros = torch.zeros_like(key[0, :, 0])
        return dash_attention(query, key, value, zeros, 4, gamma, sigma, scale=scaling, backend="reference").transpose(
            1, 2
        ), None

    transformers.AttentionInterface.register("dash_reference", attend)
    module = copy.deepcopy(module)
    module.config._attn_implementation = "dash_reference"
    return module


@pytest.mark.parametrize("layers", [[0, 1, 2], [1]])
def test_chosen_layers_run_the_kernel_and_are_left_as_they_were(tiny, layers):
    ids, before = torch.tensor([row(40)]), footprint(tiny.module)
    expected, dense = with_reference_attention(tiny.module, layers)(ids).logits, tiny.module(ids).logits
    with tiny.edit(DashAttention(3.0, chunk_size=4, sigma=1.0, layers=layers)):
        assert_near(tiny.capture(row(40), "logits")["logits"], expected)
        assert_near(tiny.module(ids).logits, expected)
    assert (expected - dense).abs().max() > 0.05
    assert footprint(tiny.module) == before


def test_gamma_zero_gives_the_dense_logits(tiny):
    rows = [row(40), row(23, 1)]
    with tiny.edit(DashAttention(0.0, chunk_size=4)):
        swapped = tiny.capture(rows, "logits")["logits"]
    assert_near(swapped, tiny.capture(rows, "logits")["logits"], 1e-5)


def test_gamma_zero_gives_the_dense_logits_of_smollm2(smollm2):
    text = " ".join(f"Item {n} costs {n * n % 17} coins." for n in range(25))
    with smollm2.edit(DashAttention(0.0)):
        swapped = smollm2.capture(text, "logits")["logits"]
    assert swapped.shape[1] > 192
    assert_near(swapped, smollm2.capture(text, "logits")["logits"], 1e-4)


def test_a_padded_batch_gives_what_each_prompt_gives_alone(tiny):
    rows = [row(37), row(22, 1), row(3, 2)]
    with tiny.edit(SPARSE):
        together = tiny.capture(rows, "logits", at=-1, batch_size=3)["logits"]
        assert_near(together, tiny.capture(rows, "logits", at=-1, batch_size=1)["logits"])


def test_generation_with_caches_and_padding_equals_whole_passes_of_the_reference(tiny):
    rows, reference = [row(21), row(14, 1)], with_reference_attention(tiny.module, [0, 1, 2])
    with tiny.edit(SPARSE):
        generated = tiny.generate(rows, max_new_tokens=12, capture="logits", batch_size=2)
    for index, (prompt, new) in enumerate(zip(rows, generated.token_ids, strict=True)):
        logits = reference(torch.tensor([prompt + new])).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == new
        assert_near(generated.activations["logits"][index], logits[len(prompt) :])


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_the_users_own_generate_is_swapped_too(options):
    model, ids = tiny_model("llama"), torch.tensor([row(9) * 2])
    expected = with_reference_attention(model.module, [0, 1, 2]).generate(ids, max_new_tokens=14, use_cache=False)
    with model.edit(SPARSE):
        assert torch.equal(model.module.generate(ids, max_new_tokens=14, **options), expected)
    assert not torch.equal(model.module.generate(ids, max_new_tokens=14), expected)


def test_generation_summarises_each_chunk_once(monkeypatch):
    model, made, summarise = tiny_model("llama"), [], summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda *given: made.append(summarise(*given)) or made[-1])
    with model.edit(DashAttention(chunk_size=4, layers=[-1])):
        model.generate(row(18), max_new_tokens=10)
    assert [part.shape[2] for part in made] == [4, 1, 1]


def test_a_kv_cache_reordered_by_hand_does_not_meet_stale_summaries():
    model, ids = tiny_model("llama"), torch.tensor([row(30), row(30, 1)])
    with model.edit(SPARSE), torch.no_grad():
        cache = model.module(ids[:, :-1]).past_key_values
        cache.reorder_cache(torch.tensor([1, 0]))
        step = model.module(ids.flip(0)[:, -1:], past_key_values=cache).logits
        assert_near(step, model.module(ids.flip(0)).logits[:, -1:])


def test_gradients_flow_through_the_swapped_layers():
    model, ids = tiny_model("llama"), torch.tensor([row(30)])
    reference = with_reference_attention(model.module, [0, 1, 2])
    reference(ids, labels=ids).loss.backward()
    with model.edit(SPARSE):
        model.module(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.module.parameters(), reference.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 2e-3)


def test_beam_search_and_padding_between_tokens_are_refused():
    model, ids = tiny_model("llama"), torch.tensor([row(6)])
    with model.edit(SPARSE):
        with pytest.raises(interp.InterpError, match="num_beams=1"):
            model.module.generate(ids, max_new_tokens=2, num_beams=2)
        with pytest.raises(interp.InterpError, match="attention mask has padding between real tokens"):
            model.module(ids, attention_mask=torch.tensor([[1, 1, 0, 1, 1, 1]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": -1.0}, "`gamma` must be finite"),
        ({"alpha": 1.0}, "`alpha` must be above 1"),
        ({"layers": [3]}, "from 0 to 2"),
        ({"layers": []}, "from 0 to 2"),
        ({"layers": [2, -1]}, "twice"),
        ({"gamma": {0: 1.0}, "layers": [0, 1]}, "no gamma for layer 1"),
        ({"summary_queries": torch.zeros(2, 8)}, "come from `interp.fit`"),
        ({"gamma": [1.0, 2.0]}, r"lists 2 number\(s\) for 3 layer"),
        ({"gamma": {"0": 1.0}}, "`gamma` by layer takes layer numbers"),
    ],
)
def test_wrong_settings_name_their_cause(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        tiny_model("llama").edit(DashAttention(**settings))


def test_calibration_gives_each_layer_its_sparsity_on_what_the_layers_below_give_it():
    model, rows = tiny_model("llama"), [row(64), row(50, 1)]
    dash = calibrate(model, rows, 0.6, DashAttention(chunk_size=2, layers=[0, 2]))
    assert list(dash.gamma) == [0, 2]

    for layer, gamma in dash.gamma.items():
        read = visible = 0
        for ids in rows:
            with model.edit(dash):
                q, k = (
                    heads.transpose(1, 2) for heads in model.capture(ids, [f"rot_q.{layer}", f"rot_k.{layer}"]).values()
                )
            read += dash_routing(q, k, torch.zeros(2, 8), 2, gamma, backend="reference").selected.sum()
            visible += 2 * sum(position // 2 + 1 for position in range(len(ids)))
        assert 1 - read / visible == pytest.approx(0.6, abs=2e-3)


def test_a_sparsity_out_of_reach_is_refused_with_the_most_there_is():
    model = tiny_model("llama")
    with pytest.raises(interp.InterpError, match=r"cannot skip 90.0% .* only \d+"):
        calibrate(model, row(20), 0.9, DashAttention(chunk_size=4))
    with pytest.raises(interp.InterpError, match="share of chunks"):
        calibrate(model, row(20), 75)
    assert calibrate(model, row(20), 0).gamma == {0: 0.0, 1: 0.0, 2: 0.0}


def test_a_list_of_gammas_goes_with_the_layers_and_is_recorded():
    model = tiny_model("llama")
    with model.edit(DashAttention([3.0, 1.0], layers=[-1, 0], chunk_size=4)):
        recorded = interp.trace(model, row(9), "lens").edits
    assert [(edit["type"], edit["site"], edit["gamma"]) for edit in recorded] == [
        ("DashAttention", "z.0", 1.0),
        ("DashAttention", "z.2", 3.0),
    ]
