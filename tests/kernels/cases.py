"""Inputs and comparisons that the kernel tests share."""

from functools import partial

import torch
from interp_kernels import dash_attention


def attention_inputs(tokens, *, queries=None, batch=1, kv_heads=1, group=2, dim=16, dtype=torch.float32):
    """q, k, v and the summary query."""
    q = torch.randn(batch, kv_heads * group, queries or tokens, dim)
    k, v = torch.randn(2, batch, kv_heads, tokens, dim)
    return (
        q.to(dtype),
        k.to(dtype),
        v.to(dtype),
        torch.randn(kv_heads, dim).to(torch.promote_types(dtype, torch.float32)),
    )


def spans_mask(tokens, *spans):
    columns = torch.arange(tokens)
    return torch.stack([(columns >= start) & (columns < end) for start, end in spans])


def restrided(tensor, how):
    """The same values in another memory layout."""
    if how == "swapped":  # as transformers hands them over
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if how == "sliced":  # part of a larger buffer, at an odd address
        return torch.nn.functional.pad(tensor, (1, 2, 0, 3), value=torch.nan)[..., :-3, 1:-2]
    if how == "columns":
        return tensor.mT.contiguous().mT
    return tensor


def with_gradients(function, tensors, upstream, dtype=None):
    """The output, then the gradient of each tensor."""
    leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True)


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of the expected values' size, or of 1 if they are smaller."""
    size = max(float(expected.detach().abs().max()), 1)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * size)


def check_against_reference(tensors, options, backend, tolerance, gradient_tolerance):
    upstream = restrided(torch.randn_like(tensors[0]), "swapped")
    out, *gradients = with_gradients(partial(dash_attention, **options, backend=backend), tensors, upstream)
    expected, *wanted = with_gradients(
        partial(dash_attention, **options, backend="reference"), tensors, upstream, torch.float64
    )
    assert (out.shape, out.dtype) == (tensors[0].shape, tensors[0].dtype)
    assert_near(out, expected, tolerance)
    for actual, exact in zip(gradients, wanted, strict=True):
        assert_near(actual, exact, gradient_tolerance)
