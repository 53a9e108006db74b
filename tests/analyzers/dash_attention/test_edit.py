import copy
from functools import partial

import pytest
import torch
import transformers
from interp_kernels import dash_attention, dash_routing
from interp_kernels._dash_attention import summaries
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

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
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}, {"num_beams": 3}],
    ids=str,
)
def test_the_users_own_generate_is_swapped_too(options):
    model, ids = tiny_model("llama"), torch.tensor([row(9) * 2])
    plain = {"max_new_tokens": 14, "use_cache": False, "num_beams": options.get("num_beams", 1)}
    expected = with_reference_attention(model.module, [0, 1, 2]).generate(ids, **plain)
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


def test_padding_between_tokens_is_refused():
    model, ids, mask = tiny_model("llama"), torch.tensor([row(6)]), torch.tensor([[1, 1, 1, 1, 0, 1]])
    refused = partial(pytest.raises, interp.InterpError, match="attention mask has padding between real tokens")
    with model.edit(SPARSE):
        with refused():
            model.module(ids, attention_mask=mask)
        with torch.no_grad():
            cache = model.module(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
            with refused():
                model.module(ids[:, -1:], attention_mask=mask, past_key_values=cache)


def steps(module, ids, first, cache=None):
    """The logits from position `first` on, a token at a time, and the cache."""
    cache = cache or module(ids[:, :first]).past_key_values
    logits = [module(ids[:, [n]], past_key_values=cache).logits for n in range(first, ids.shape[1])]
    return torch.cat(logits, 1), cache


@torch.no_grad()
def test_a_step_writes_into_the_memory_that_the_prompt_was_given(tiny):
    ids = torch.tensor([row(30)])
    with tiny.edit(SPARSE):
        cache = tiny.module(ids[:, :20]).past_key_values
        addresses = [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers]
        steps(tiny.module, ids, 20, cache)
    assert [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers] == addresses
    assert cache.get_seq_length() == 30
    assert all(type(layer) is transformers.DynamicLayer and "update" not in vars(layer) for layer in cache.layers)


@torch.no_grad()
def test_a_cache_passes_into_and_out_of_the_block():
    model, ids, dense = tiny_model("llama"), torch.tensor([row(30)]), DashAttention(0.0, chunk_size=4)
    cache = model.module(ids[:, :12]).past_key_values
    with model.edit(dense):
        inside, _ = steps(model.module, ids[:, :22], 12, cache)
    outside, _ = steps(model.module, ids, 22, cache)
    assert_near(torch.cat([inside, outside], 1), model.module(ids).logits[:, 12:])


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


@pytest.mark.parametrize("fork", [copy.deepcopy, shallow_copy])
@torch.no_grad()
def test_two_continuations_of_one_cache_do_not_overwrite_each_other(fork):
    model, texts = tiny_model("llama"), [torch.tensor([row(18) + row(9, seed)]) for seed in (1, 2)]
    with model.edit(SPARSE):
        _, cache = steps(model.module, texts[0][:, :18], 16)
        caches = cache, fork(cache)
        for last in (22, 27):
            for ids, own in zip(texts, caches, strict=True):
                logits, _ = steps(model.module, ids[:, :last], own.get_seq_length(), own)
                assert_near(logits[:, -1], model.module(ids[:, :last], use_cache=False).logits[:, -1])


@torch.no_grad()
def test_one_key_changed_by_hand_inside_a_chunk_changes_its_summary():
    model, ids = tiny_model("llama"), torch.tensor([row(30)])
    with model.edit(SPARSE):
        _, cache = steps(model.module, ids[:, :29], 27)
        cache.layers[0].keys[:, :, 9] *= -30
        fresh = transformers.DynamicCache([(layer.keys.clone(), layer.values.clone()) for layer in cache.layers])
        assert_near(steps(model.module, ids, 29, cache)[0], steps(model.module, ids, 29, fresh)[0], 1e-6)


def test_keys_can_be_read_and_edited_while_generating():
    model, prompt = tiny_model("llama"), row(18)
    with model.edit(SPARSE, interp.Apply("rot_k.1", lambda keys: 2 * keys)):
        cached, plain = (
            model.generate(prompt, max_new_tokens=8, capture=["rot_k.2", "logits"], use_cache=use).activations
            for use in (True, False)
        )
    for site in ("rot_k.2", "logits"):
        assert_near(cached[site], plain[site])


def test_rows_that_end_early_leave_the_others_as_they_were():
    model, rows = tiny_model("llama"), [row(12 + seed, seed) for seed in range(10)]
    with model.edit(SPARSE):
        together, alone = (
            model.generate(rows, max_new_tokens=12, stop_ids=range(0, VOCAB, 6), batch_size=size).token_ids
            for size in (10, 1)
        )
    assert together == alone
    assert len(set(map(len, alone))) > 2


def test_a_padded_batch_in_the_users_own_generate():
    model, rows = tiny_model("llama"), [row(21), row(14, 1)]
    ids = torch.tensor([rows[0], [0] * 7 + rows[1]])
    mask, reference = (
        (torch.arange(21) >= torch.tensor([[0], [7]])).long(),
        with_reference_attention(model.module, [0, 1, 2]),
    )
    with model.edit(SPARSE):
        new = model.module.generate(ids, attention_mask=mask, max_new_tokens=9, pad_token_id=0)[:, 21:]
    for prompt, ours in zip(rows, new, strict=True):
        assert torch.equal(ours, reference.generate(torch.tensor([prompt]), max_new_tokens=9, use_cache=False)[0, -9:])


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_layers_with_a_sliding_window_stay_dense(family):
    def attend(attention, query, key, value, mask, scaling=None, **options):
        if attention.layer_idx != 1:
            return sdpa_attention_forward(attention, query, key, value, mask, scaling=scaling, **options)
        zeros = torch.zeros_like(key[0, :, 0])
        return dash_attention(query, key, value, zeros, 4, 3.0, 1.0, scale=scaling, backend="reference").transpose(
            1, 2
        ), None

    transformers.AttentionInterface.register("dash_between_windows", attend)
    transformers.AttentionMaskInterface.register("dash_between_windows", sdpa_mask)
    model, prompt = tiny_model(family), row(25)
    reference = copy.deepcopy(model.module)
    reference.config._attn_implementation = "dash_between_windows"
    with model.edit(SPARSE):
        assert [edit.site for edit in model.edits] == ["z.1"]
        generated = model.generate(prompt, max_new_tokens=9, capture="logits")
    ids = torch.tensor([prompt + generated.token_ids[0]])
    assert_near(generated.activations["logits"], reference(ids).logits[:, 25:])
    assert (reference(ids).logits - model.module(ids).logits).abs().max() > 0.02
    with pytest.raises(interp.InterpError, match=r"Layer 0 has a sliding window.* any of \[1\]"):
        model.edit(DashAttention(layers=[0, 1]))


def test_a_model_of_windows_alone_is_refused_unless_they_are_as_long_as_its_context():
    with pytest.raises(interp.InterpError, match=r"Every layer .* has a sliding window"):
        tiny_model("mistral").edit(SPARSE)
    model = tiny_model("mistral", sliding_window=64)
    with model.edit(DashAttention(0.0, chunk_size=4)):
        swapped = model.generate(row(30), max_new_tokens=6, capture="logits").activations["logits"]
    assert_near(swapped, model.generate(row(30), max_new_tokens=6, capture="logits").activations["logits"])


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
        ({"gamma": [1.0, 2.0]}, r"lists 2 numbers for 3 layer"),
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
