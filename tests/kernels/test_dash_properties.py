"""Every fast path against the float64 reference, on drawn shapes, strides, dtypes and padding."""

import random
from functools import partial

import pytest
import torch
from interp_kernels import dash_attention, dash_routing
from interp_kernels._dash_attention import layout, reference, settings, torch_path

from tests.kernels.cases import (
    assert_near,
    attention_inputs,
    check_against_reference,
    restrided,
    spans_mask,
)

LAYOUTS = ["plain", "swapped", "sliced", "columns"]


def draw(seed, backend, dtype=torch.float32):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    small = backend == "triton"  # the interpreter takes milliseconds for each step of each program
    chunk = choose([7, 16, 24, 80] if small else [1, 3, 7, 16, 24, 64, 80])
    tokens = choose(range(chunk + 1, chunk * (3 if small else 7) + 18))
    batch, queries = (
        choose([1, 2] if small else [1, 2, 3]),
        min(choose([1, 3, 11, 18 if small else tokens, 999]), tokens),
    )
    *tensors, u = attention_inputs(
        tokens,
        queries=min(queries, 26) if small else queries,
        batch=batch,
        kv_heads=choose([1, 2]) if batch == 1 or not small else 1,
        group=choose([1, 2, 3, 5] if small else [1, 2, 3, 4, 7, 26]),
        dim=choose([1, 5, 16, 40, 64, 80]),
        dtype=dtype,
    )
    spans = [(choose(range(tokens // 2 + 1)), tokens - choose([0, 0, 1, tokens // 3])) for _ in range(batch)]
    return [*(restrided(tensor, choose(LAYOUTS)) for tensor in tensors), u], {
        "chunk_size": chunk,
        "gamma": choose([0.5, 3.0, 10.0]),
        "sigma": choose([1.0, 4.0, 1e6]),
        "prior": choose(["centered", "raw"]),
        "alpha": choose([1.25, 1.5, 1.5, 1.5, 2.0, 2.5]),
        "scale": choose([None, 0.2]),
        "valid": choose([None, spans_mask(tokens, *spans)]),
        "grid": choose(["tensor", "sequence"]),
    }


@pytest.mark.parametrize("path", ["torch", "cpp"])
@pytest.mark.parametrize("seed", range(40))
def test_float64_outputs_and_gradients(path, seed):
    tensors, options = draw(seed, path, torch.float64)
    check_against_reference(tensors, options, path, 1e-9, 1e-7)


@pytest.mark.parametrize("seed", range(100, 108))
def test_float32_outputs_and_gradients(backend, seed):
    """The centered prior's gradient grows without bound at the edge of the support, which sets the second tolerance."""
    tensors, options = draw(seed, backend)
    check_against_reference(tensors, options, backend, 1e-4, 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(200, 204))
def test_half_precision_routing_and_then_attention_given_that_routing(backend, dtype, seed):
    """Rounding can move a chunk across the edge of the support, so the two steps are checked apart."""
    (q, k, v, u), options = draw(seed, backend, dtype)
    options["alpha"] = 1.5
    weights, eps = dash_routing(q, k, u, **options, backend=backend).weights, torch.finfo(dtype).eps
    assert_near(weights, dash_routing(q.double(), k.double(), u, **options, backend="reference").weights, 8 * eps)

    valid = options["valid"]
    spans = None if valid is None else layout.find_spans(valid, options["grid"] == "sequence")
    checked = settings.checked_settings(q.shape[3], **{name: options[name] for name in options.keys() - {"valid"}})
    real, chunk, queries, values, keys = reference.prepare(
        spans, checked.chunk_size, q.double(), v.double(), k.double()
    )
    expected = reference.attention(queries, keys, values, weights.double(), real, chunk, checked)
    assert_near(dash_attention(q, k, v, u, **options, backend=backend), expected, 2 * eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_gradients(backend, dtype):
    """Under the raw prior a chunk enters with weight 0, so rounding cannot make the result jump."""
    eps, options = torch.finfo(dtype).eps, {"chunk_size": 16, "gamma": 4.0, "prior": "raw"}
    check_against_reference(attention_inputs(60, group=3, dim=32, dtype=dtype), options, backend, 2 * eps, 8 * eps)


def test_queries_in_several_slabs(backend, monkeypatch):
    monkeypatch.setattr(torch_path, "_SLAB", 50)
    monkeypatch.setattr(torch_path, "_ROUTED_TOGETHER", 16)
    if backend == "triton":
        monkeypatch.setattr("interp_kernels._dash_attention.triton_path._PARTIALS", 1e-9)
    options = {"chunk_size": 24, "gamma": 12.0, "sigma": 2.0, "valid": spans_mask(150, (5, 141)), "grid": "sequence"}
    check_against_reference(attention_inputs(150, queries=135, group=1), options, backend, 1e-4, 1e-3)


def test_a_group_of_more_heads_than_a_tile_has_rows(backend):
    options = {"chunk_size": 8, "gamma": 4.0, "prior": "raw"}
    check_against_reference(attention_inputs(30, queries=3, group=19), options, backend, 1e-4, 1e-3)


def test_more_chunks_than_a_routing_block_holds(backend):
    options = {"chunk_size": 2, "gamma": 6.0, "prior": "raw"}
    check_against_reference(attention_inputs(300, queries=3, group=1), options, backend, 1e-4, 1e-3)


@pytest.mark.parametrize(("tokens", "queries"), [(1500, 1), (1500, 4), (700, 700)])
def test_cpp_with_more_threads_than_heads(threads, tokens, queries):
    torch.manual_seed(0)
    threads(7)
    tensors = attention_inputs(tokens, queries=queries, batch=2, dtype=torch.float64)
    options = {"chunk_size": 8, "gamma": 5.0, "sigma": 1.0, "valid": spans_mask(tokens, (13, tokens), (0, tokens - 2))}
    check_against_reference(tensors, options, "cpp", 1e-9, 1e-7)


@pytest.mark.parametrize(("prior", "alpha"), [("centered", 1.5), ("raw", 1.25), ("centered", 2.5)])
def test_gradients_match_finite_differences(cpu_backend, prior, alpha):
    tensors = [tensor.requires_grad_() for tensor in attention_inputs(11, dim=2, dtype=torch.float64)]
    options = {"gamma": 2.0, "sigma": 1.0, "prior": prior, "alpha": alpha, "valid": spans_mask(11, (1, 11))}
    assert torch.autograd.gradcheck(partial(dash_attention, chunk_size=2, **options, backend=cpu_backend), tensors)


def test_offsets_beyond_32_bits(backend):
    """The tokens lie far apart in a buffer whose other pages are never touched, and so take no memory."""
    q, k, v, u = attention_inputs(40, queries=2, dtype=torch.float16)
    stride = 2**31 // 36
    distant = torch.empty(40 * stride, dtype=torch.float16).as_strided((1, 1, 40, 32), (0, 0, stride, 1))
    far_k, far_v = distant[..., :16].copy_(k), distant[..., 16:].copy_(v)
    attend = partial(dash_attention, chunk_size=8, gamma=2.0, prior="raw", backend=backend)
    assert_near(attend(q, far_k, far_v, u), attend(q, k, v, u), 1e-3)
