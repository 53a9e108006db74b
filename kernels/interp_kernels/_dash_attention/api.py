"""The public functions of DashAttention."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from interp_kernels._backends import (
    Backend,
    check_backend,
    exact_dtype,
    needs_operator,
    record,
    unit_stride,
    without_autocast,
)
from interp_kernels._dash_attention import operators, reference
from interp_kernels._dash_attention.cache import SummaryCache
from interp_kernels._dash_attention.layout import find_spans, find_spans_operator, reach
from interp_kernels._dash_attention.routing import Routing, prior_bias
from interp_kernels._dash_attention.settings import Settings, check_tensors, checked_settings
from interp_kernels._dash_attention.summaries import summarise
from interp_kernels._errors import KernelError


def dash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    summary_query: Tensor,
    chunk_size: int = 64,
    gamma: float = 1.0,
    sigma: float = 1e6,
    prior: Literal["centered", "raw"] = "centered",
    alpha: float = 1.5,
    scale: float | None = None,
    valid: Tensor | None = None,
    *,
    grid: Literal["tensor", "sequence"] = "tensor",
    cache: SummaryCache | None = None,
    append: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`dash_attention(q, k, v, torch.zeros(kv_heads, d), gamma=4.0)` is causal attention that skips chunks.

    Each token scores a summary of every earlier chunk, keeps those to which entmax gives any weight, and
    attends to them and to its own chunk. The result has the shape and dtype of `q`.

    Args:
        q: `[batch, head, query, d]`, rotated already. The queries are the last tokens among the keys.
        k: `[batch, kv_head, key, d]`, rotated already, with any KV cache in front. `v` likewise.
        summary_query: `[kv_head, d]`, which pools a chunk's keys into its summary. Zeros take their mean.
        gamma: The sharpness of routing. Larger is sparser, and 0 with the centered prior is dense attention.
        sigma: The temperature of the centered prior. Larger makes a chunk's weight matter less.
        prior: What is added to a chunk's scores: `(ln w - mean ln w) / sigma`, or `ln w` if "raw".
        alpha: Entmax's exponent, in (1, 4]. 2 is sparsemax.
        scale: Stands for `1 / sqrt(d)` in pooling, routing and attention.
        valid: `[batch, key]`, false for padding on either side. Padding is not attended to, and gives zeros.
        grid: Whether chunks count from the tensor's first column, as in the authors' code, or from each
            sequence's first real token, which makes a padded sequence give what it gives alone.
        cache: Holds keys, values and summaries between decode steps.
        append: Says that `k` and `v` are only the new tokens', and adds them to the cache. Without `valid`, they
            are real and the padding before them is as it was.
        backend: Forces a path. `last_backend()` tells which one ran.
    """
    _check_cache(cache, append)
    options = chunk_size, gamma, sigma, prior, alpha, scale, grid, backend, valid is None
    is_plain = (
        append and valid is None and type(q) is type(k) is type(v) is Tensor and isinstance(summary_query, Tensor)
    )
    if cache and is_plain and (out := _uncompiled(cache._step)(q, k, v, summary_query, options)) is not None:
        return out
    check_tensors(q, k, v, summary_query, valid, cache.length if cache and append and valid is not None else 0)
    check_backend(backend)
    settings = checked_settings(q.shape[3], chunk_size, gamma, sigma, prior, alpha, scale, grid)
    if cache is not None and append:
        with without_autocast(q):
            return _uncompiled(cache._attend)(
                q, k, v, summary_query, valid, grid == "sequence", settings, backend, options
            )
    spans = _spans(valid, grid)
    if not q.numel():
        return q.clone()
    with without_autocast(q):
        if backend == "reference":
            record(backend)
            return reference.forward(q, k, v, summary_query, _beside(spans, q), settings)
        summaries = _summaries(k, summary_query, spans, settings, cache)
        forward = operators.forward_operator if needs_operator(q, k, v, summaries) else operators.forward
        return forward(q, k, v, summaries, _beside(spans, q), backend, *settings)[0]


@torch.no_grad()
def dash_routing(
    q: Tensor,
    k: Tensor,
    summary_query: Tensor,
    chunk_size: int = 64,
    gamma: float = 1.0,
    sigma: float = 1e6,
    prior: Literal["centered", "raw"] = "centered",
    alpha: float = 1.5,
    scale: float | None = None,
    valid: Tensor | None = None,
    *,
    grid: Literal["tensor", "sequence"] = "tensor",
    cache: SummaryCache | None = None,
    backend: Backend = "auto",
) -> Routing:
    """`dash_routing(q, k, summary_query, gamma=4.0).sparsity`: what `dash_attention` chooses with these arguments.

    The record has an entry per query and chunk, and carries no gradient. For part of a long context, pass
    `q[:, :, first:last]` and `k[:, :, :last]`.
    """
    _check_cache(cache)
    check_tensors(q, k, k, summary_query, valid)
    check_backend(backend)
    settings = checked_settings(q.shape[3], chunk_size, gamma, sigma, prior, alpha, scale, grid)
    spans = _spans(valid, grid)
    chunks = torch.arange(-(-k.shape[2] // settings.chunk_size), device=q.device)
    with without_autocast(q):
        if not q.numel():
            weights = q.new_zeros((*k.shape[:2], q.shape[2], len(chunks)), dtype=exact_dtype(q))
        elif backend == "reference":
            record(backend)
            real, chunk, queries, keys = reference.prepare(_beside(spans, q), settings.chunk_size, q, k)
            weights = reference.routing_weights(queries, keys, summary_query.to(keys.dtype), real, chunk, settings)
        else:
            summaries = _summaries(k, summary_query, spans, settings, cache)
            path = operators.path(backend, q)
            weights = path.routing_weights(unit_stride(q), k, summaries, _beside(spans, q), settings)
    first, own = reach(_beside(spans, q), q.shape[2], k.shape[2], settings.chunk_size, q.device)
    is_own = chunks == own
    visible = (own - first + 1).clamp_min(0)[:, 0, :, 0].expand(q.shape[0], -1)
    return Routing(weights, (weights != 0) | is_own, prior_bias(weights, settings).masked_fill_(is_own, 0), visible)


def _spans(valid: Tensor | None, grid: str) -> Tensor | None:
    if valid is None:
        return None
    return (find_spans_operator if torch.compiler.is_compiling() else find_spans)(valid, grid == "sequence")


def _beside(spans: Tensor | None, q: Tensor) -> Tensor | None:
    return None if spans is None else spans.to(q.device, non_blocking=spans.is_cpu)


def _summaries(
    k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings, cache: SummaryCache | None
) -> Tensor:
    kept = None if cache is None else _uncompiled(cache._summaries_of)(k, summary_query, spans, settings)
    return summarise(k, summary_query, _beside(spans, k), settings) if kept is None else kept


def _check_cache(cache: SummaryCache | None, needed: bool = False) -> None:
    if cache is None and needed:
        raise KernelError("`append` needs a `cache` to add the keys and values to.")
    if cache is not None and not isinstance(cache, SummaryCache):
        raise KernelError(f"`cache` must be a SummaryCache, not a {type(cache).__name__}. Other caches go in k and v.")


def _uncompiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(method) if torch.compiler.is_compiling() else method
