import pytest
import torch
from interp_kernels import KernelError, SummaryCache, dash_attention
from interp_kernels._dash_attention import summaries

from tests.kernels.cases import assert_near, attention_inputs, spans_mask, with_gradients

SPARSE = {"chunk_size": 4, "gamma": 6.0, "sigma": 1.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_step(inputs, cache, first, last, valid=None, **options):
    q, k, v, u = inputs
    arguments = (q[:, :, first:last], k[:, :, :last], v[:, :, :last], u)
    options = SPARSE | options | {"valid": None if valid is None else valid[:, :last]}
    assert_near(dash_attention(*arguments, **options, cache=cache), dash_attention(*arguments, **options), 1e-5)


@pytest.mark.parametrize("grid", ["tensor", "sequence"])
@pytest.mark.parametrize("stride", [1, 3, 9])
def test_a_cache_changes_nothing_while_padded_sequences_grow(grid, stride):
    inputs, cache = attention_inputs(50, batch=3), SummaryCache()
    valid = spans_mask(50, (0, 50), (6, 50), (13, 50))
    check_step(inputs, cache, 0, 10, valid, grid=grid)
    for first in range(10, 50, stride):
        check_step(inputs, cache, first, min(first + stride, 50), valid, grid=grid)


def test_each_chunk_is_summarised_once_even_if_a_step_is_repeated(monkeypatch):
    made, summarise = [], summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda *given: made.append(summarise(*given)) or made[-1])
    (q, k, v, u), cache = attention_inputs(30), SummaryCache()
    dash_attention(q[:, :, :10], k[:, :, :10], v[:, :, :10], u, **SPARSE, cache=cache)
    for last in sorted([*range(11, 31)] * 2):
        dash_attention(q[:, :, last - 1 : last], k[:, :, :last], v[:, :, :last], u[:], **SPARSE, cache=cache)
    assert [part.shape[2] for part in made] == [2, 1, 1, 1, 1, 1]


def test_a_cropped_kv_cache_drops_the_summaries_of_rejected_tokens():
    inputs, cache = attention_inputs(40), SummaryCache()
    check_step(inputs, cache, 0, 40)
    inputs[1][:, :, 18:] = torch.randn(22, 16)
    check_step(inputs, cache, 18, 19)
    check_step(inputs, cache, 19, 40)


def test_a_prefill_starts_afresh():
    (*first, u), (*second, _), cache = attention_inputs(30), attention_inputs(30, batch=2), SummaryCache()
    check_step((*first, u), cache, 0, 30)
    check_step((*second, u), cache, 0, 30)


def test_a_changed_summary_query_or_chunk_size_is_noticed():
    inputs, cache = attention_inputs(40), SummaryCache()
    check_step(inputs, cache, 0, 30)
    inputs[3].mul_(-3)
    check_step(inputs, cache, 30, 31)
    check_step((*inputs[:3], torch.randn(1, 16)), cache, 31, 32)
    check_step(inputs, cache, 32, 33, chunk_size=5)


def test_reorder_follows_beams():
    (q, k, v, u), cache, beams = attention_inputs(30, batch=3), SummaryCache(), torch.tensor([2, 2, 0])
    check_step((q, k, v, u), cache, 0, 26)
    cache.reorder(beams)
    check_step((q[beams], k[beams], v[beams], u), cache, 26, 27)


@pytest.mark.parametrize("padded", [False, True])
def test_a_cache_shared_by_two_layers_or_not_reordered_changes_nothing(padded):
    (*first, u), (*second, _), cache = attention_inputs(30, batch=2), attention_inputs(30, batch=2), SummaryCache()
    options = {"valid": spans_mask(30, (3, 30), (3, 30)), "grid": "sequence"} if padded else {}
    for step in [(0, 26), (26, 27), (27, 28), (10, 11)]:
        for layer in (first, second):
            check_step((*layer, u), cache, *step, **options)
    check_step((*(tensor.flip(0) for tensor in second), u), cache, 11, 12, **options)


def test_a_crop_summarises_again_only_what_it_cut(monkeypatch):
    (q, k, v, u), cache = attention_inputs(30), SummaryCache()
    dash_attention(q, k, v, u, **SPARSE, cache=cache)
    made, summarise = [], summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda *given: made.append(summarise(*given)) or made[-1])
    dash_attention(q[:, :, 18:22], k[:, :, :22], v[:, :, :22], u, **SPARSE, cache=cache)
    assert [part.shape[2] for part in made] == [1]


def test_a_cache_from_another_batch_is_refused():
    cache = SummaryCache()
    check_step(attention_inputs(30), cache, 0, 20)
    with pytest.raises(KernelError, match="one SummaryCache for each layer and batch"):
        check_step(attention_inputs(30, batch=2), cache, 20, 21)


def test_gradients_reach_chunks_that_were_cached():
    (q, k, v, u), cache = attention_inputs(30), SummaryCache()
    check_step((q, k, v, u), cache, 0, 29)
    tensors, upstream = (q[:, :, -1:], k, v, u), torch.randn(1, 2, 1, 16)
    cached = with_gradients(lambda *t: dash_attention(*t, **SPARSE, cache=cache), tensors, upstream)
    plain = with_gradients(lambda *t: dash_attention(*t, **SPARSE, backend="reference"), tensors, upstream)
    for actual, expected in zip(cached, plain, strict=True):
        assert_near(actual, expected, 1e-4)
