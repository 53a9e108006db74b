import copy
from functools import partial

import pytest
import torch
from interp_kernels import KernelError, SummaryCache, dash_attention, dash_routing
from interp_kernels._dash_attention import api, summaries

from tests.kernels.cases import assert_near, attention_inputs, spans_mask, with_gradients

SPARSE = {"chunk_size": 4, "gamma": 6.0, "sigma": 1.0}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="A CUDA graph needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def summarised(monkeypatch):
    """How many chunks each call of `summarise` has made."""
    counts, summarise = [], summaries.summarise

    def counted(*given):
        made = summarise(*given)
        counts.append(made.shape[2])
        return made

    monkeypatch.setattr(summaries, "summarise", counted)
    monkeypatch.setattr(api, "summarise", counted)
    return counts


def expected(inputs, first, last, valid=None, **options):
    q, k, v, u = (tensor.double() for tensor in inputs)
    options = SPARSE | options | {"valid": None if valid is None else valid[:, :last], "backend": "reference"}
    return dash_attention(q[:, :, first:last], k[:, :, :last], v[:, :, :last], u, **options)


def appended(inputs, cache, first, last, **options):
    new = (tensor[:, :, first:last] for tensor in inputs[:3])
    return dash_attention(*new, inputs[3], **SPARSE | options, cache=cache, append=True)


def check_append(inputs, cache, first, last, valid=None, says_valid=True, tolerance=1e-5, **options):
    given = valid[:, :last] if valid is not None and says_valid else None
    out = appended(inputs, cache, first, last, valid=given, **options)
    assert_near(out, expected(inputs, first, last, valid, **options), tolerance)
    assert cache.length == last


@pytest.mark.parametrize("grid", ["tensor", "sequence"])
@pytest.mark.parametrize("stride", [1, 5])
def test_padded_sequences_grow(backend, grid, stride):
    inputs, cache, valid = attention_inputs(24, batch=2), SummaryCache(), spans_mask(24, (2, 24), (7, 24))
    check_append(inputs, cache, 0, 14, valid, grid=grid, backend=backend)
    for first in range(14, 24, stride):
        check_append(inputs, cache, first, first + stride, valid, first % 3 == 0, grid=grid, backend=backend)
    assert cache.starts == [2, 7]


def test_sequences_start_late_and_end_early(backend):
    inputs, cache, valid = attention_inputs(16, batch=2), SummaryCache(), spans_mask(16, (0, 13), (10, 16))
    check_append(inputs, cache, 0, 9, valid, grid="sequence", backend=backend)
    for first in range(9, 15):
        check_append(inputs, cache, first, first + 1, valid, grid="sequence", backend=backend)
    with pytest.raises(KernelError, match="has ended in padding"):
        appended(inputs, cache, 15, 16, grid="sequence", backend=backend)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"group": 1, "dim": 5}, {"chunk_size": 1, "alpha": 1.25}),
        ({"group": 7, "dim": 40, "kv_heads": 2}, {"chunk_size": 7, "prior": "raw", "alpha": 2.0}),
        ({"group": 19}, {"chunk_size": 40, "alpha": 2.5, "scale": 0.2}),
    ],
    ids=["narrow", "odd", "long chunks"],
)
def test_steps_across_a_chunks_end_at_other_shapes_and_settings(backend, shape, options):
    first = 3 * max(options["chunk_size"], 7) - 1
    inputs, cache = attention_inputs(first + 3, **shape), SummaryCache(first + 3)
    cache.append(inputs[1][:, :, :first], inputs[2][:, :, :first])
    for position in range(first, first + 3):
        check_append(inputs, cache, position, position + 1, tolerance=1e-4, **options, backend=backend)
    assert torch.equal(cache.keys, inputs[1])
    assert torch.equal(cache.values, inputs[2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_steps_in_half_precision(backend, dtype):
    inputs, cache = attention_inputs(66, group=3, dtype=dtype), SummaryCache(66)
    cache.append(inputs[1][:, :, :63], inputs[2][:, :, :63])
    options = {"chunk_size": 16, "prior": "raw", "tolerance": 2 * torch.finfo(dtype).eps, "backend": backend}
    for position in range(63, 66):
        check_append(inputs, cache, position, position + 1, **options)


def test_a_step_copies_nothing_until_the_capacity_is_passed(backend):
    inputs, cache = attention_inputs(16), SummaryCache(13)
    check_append(inputs, cache, 0, 11, backend=backend)
    addresses = [cache.keys.data_ptr()]
    for position in range(11, 16):
        check_append(inputs, cache, position, position + 1, backend=backend)
        addresses.append(cache.keys.data_ptr())
    assert addresses == [addresses[0]] * 3 + [addresses[-1]] * 3
    assert addresses[0] != addresses[-1]


def test_each_chunk_is_summarised_once_and_again_only_after_a_crop(summarised):
    inputs, cache = attention_inputs(30), SummaryCache(20)
    check_append(inputs, cache, 0, 10)
    for position in range(10, 30):
        check_append(inputs, cache, position, position + 1)
    dash_routing(inputs[0], cache.keys, inputs[3], **SPARSE, cache=cache)
    assert summarised == [2, 1, 1, 1, 1, 1]
    cache.crop(18)
    inputs[1][:, :, 18:] = torch.randn(12, 16)
    check_append(inputs, cache, 18, 22)
    assert summarised[6:] == [1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_between_steps_meets_a_stale_summary(backend, mode):
    inputs, cache = attention_inputs(30, batch=2), SummaryCache(30)
    step = partial(check_append, backend=backend)
    with mode():
        cache.append(inputs[1][:, :, :21], inputs[2][:, :, :21])
        step(inputs, cache, 21, 22)
        for keys in (inputs[1], cache.keys):  # by hand, in the middle of a chunk
            keys[:, :, 5] *= -9
        step(inputs, cache, 22, 23)
        inputs[3].mul_(-3)
        step(inputs, cache, 23, 24)
        step(inputs, cache, 24, 25, chunk_size=5)
        cache.crop(18)
        inputs[1][:, :, 18:] = 5 * torch.randn(12, 16)
        for position in range(18, 21):
            step(inputs, cache, position, position + 1, chunk_size=5)


def test_a_summary_query_changed_behind_torchs_back_gives_no_wrong_number(backend):
    inputs, cache = attention_inputs(23), SummaryCache(23)
    cache.append(inputs[1][:, :, :21], inputs[2][:, :, :21])
    check_append(inputs, cache, 21, 22, backend=backend)
    inputs[3].data.mul_(-3)
    out = appended(inputs, cache, 22, 23, backend=backend)
    if backend == "triton":
        assert out.isnan().all()
    else:
        assert_near(out, expected(inputs, 22, 23), 1e-5)


def test_a_nan_key_shows_in_a_step(backend):
    inputs, cache = attention_inputs(22), SummaryCache(22)
    inputs[1][0, 0, 5, 0] = torch.nan
    cache.append(inputs[1][:, :, :21], inputs[2][:, :, :21])
    assert appended(inputs, cache, 21, 22, backend=backend).isnan().all()


def test_reorder_follows_beams_and_a_copy_goes_its_own_way(backend):
    inputs, cache, beams = attention_inputs(20, batch=3), SummaryCache(20), torch.tensor([2, 2, 0])
    valid, options = spans_mask(20, (0, 20), (1, 20), (6, 20)), {"grid": "sequence", "backend": backend}
    cache.append(inputs[1][:, :, :17], inputs[2][:, :, :17])
    check_append(inputs, cache, 17, 18, valid, **options)
    twin = copy.deepcopy(cache)
    cache.reorder(beams)
    check_append([*(tensor[beams] for tensor in inputs[:3]), inputs[3]], cache, 18, 19, valid[beams], False, **options)
    check_append(inputs, twin, 18, 19, valid, False, **options)


def test_a_cache_shared_by_calls_that_bring_their_own_keys_changes_nothing(backend):
    (q, k, v, u), cache = attention_inputs(22), SummaryCache()
    cache.append(k, v)
    other = k.clone()
    other[:, :, 5] *= -9
    for keys in (k, other, cache.keys):
        out = dash_attention(q[:, :, -1:], keys, v, u, **SPARSE, cache=cache, backend=backend)
        assert_near(out, expected((q, keys, v, u), 21, 22), 1e-5)


def test_what_a_cache_cannot_do_is_refused():
    inputs, cache = attention_inputs(30), SummaryCache()
    check_append(inputs, cache, 0, 20)
    for other in (attention_inputs(30, batch=2), attention_inputs(30, dtype=torch.float16)):
        with pytest.raises(KernelError, match="one SummaryCache for each layer and batch"):
            appended(other, cache, 20, 21)
    with pytest.raises(KernelError, match="carries no gradient"):
        appended([inputs[0].clone().requires_grad_(), *inputs[1:]], cache, 20, 21)
    with pytest.raises(KernelError, match=r"must be \[batch, key\] = \[1, 21\]"):
        appended(inputs, cache, 20, 21, valid=torch.ones(1, 1, dtype=torch.bool))
    with pytest.raises(KernelError, match="needs a `cache`"):
        appended(inputs, None, 20, 21)
    with pytest.raises(KernelError, match="holds 20 tokens"):
        cache.crop(21)
    check_append(inputs, cache, 20, 21)


def test_gradients_reach_the_summary_query_through_a_caches_own_keys():
    inputs, cache = attention_inputs(30), SummaryCache()
    check_append(inputs, cache, 0, 30)
    upstream = torch.randn(1, 2, 1, 16)
    cached, plain = (
        with_gradients(
            lambda q, u, more=more: dash_attention(q, cache.keys, cache.values, u, **SPARSE, **more),
            (inputs[0][:, :, -1:], inputs[3]),
            upstream,
        )
        for more in ({"cache": cache}, {"backend": "reference"})
    )
    for actual, wanted in zip(cached, plain, strict=True):
        assert_near(actual, wanted, 1e-4)


def test_a_backward_pass_refuses_keys_that_were_cropped_and_written_over():
    inputs, cache = attention_inputs(30), SummaryCache()
    check_append(inputs, cache, 0, 30)
    q = inputs[0][:, :, -1:].clone().requires_grad_()
    out = dash_attention(q, cache.keys, cache.values, inputs[3], **SPARSE)
    cache.crop(20)
    appended(inputs, cache, 3, 4)
    with pytest.raises(RuntimeError, match="modified"):
        out.sum().backward()


def captured(inputs, cache, position):
    """A graph of one step, and a function that replays it on the token at a position."""
    static = [tensor[:, :, position, None].clone() for tensor in inputs[:3]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = dash_attention(*static, inputs[3], **SPARSE, cache=cache, append=True)

    def replay(position):
        for own, tensor in zip(static, inputs, strict=False):
            own.copy_(tensor[:, :, position, None])
        graph.replay()
        return out

    return replay


@needs_gpu
def test_one_graph_serves_every_step_and_gives_nan_past_the_capacity():
    inputs, cache = [tensor.cuda() for tensor in attention_inputs(61, batch=2)], SummaryCache(60)
    check_append(inputs, cache, 0, 20)
    check_append(inputs, cache, 20, 21)
    replay = captured(inputs, cache, 21)
    for start in (21, 30):
        cache.crop(start)
        for position in range(start, 60):
            assert_near(replay(position), expected(inputs, position, position + 1), 1e-5)
        assert torch.equal(cache.keys, inputs[1][:, :, :60])
    assert replay(60).isnan().all()
    with pytest.raises(KernelError, match="replayed past"):
        cache.crop(30)


@needs_gpu
def test_a_graph_gives_nan_once_the_cache_has_gone_on_without_it():
    inputs, cache = [tensor.cuda() for tensor in attention_inputs(40)], SummaryCache(60)
    check_append(inputs, cache, 0, 20)
    check_append(inputs, cache, 20, 21)
    replay = captured(inputs, cache, 21)
    replay(21)
    check_append(inputs, cache, 22, 23)
    assert_near(replay(23), expected(inputs, 23, 24), 1e-5)
    check_append(inputs, cache, 24, 30)
    assert replay(30).isnan().all()
    check_append(inputs, cache, 30, 31)
