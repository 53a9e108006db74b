"""DashAttention as its formulas state it: dense, differentiated by autograd, and apart from the fast paths."""

import torch
from torch import Tensor

from interp_kernels._dash_attention.settings import FLOOR, Settings


def entmax(scores: Tensor, allowed: Tensor, alpha: float) -> Tensor:
    """`p = [(alpha - 1) z - tau]+ ** (1 / (alpha - 1))` over the allowed entries, with tau such that p sums to 1."""
    power = 1 / (alpha - 1)
    x = ((alpha - 1) * scores).masked_fill(~allowed, -1e30)
    x = x - x.amax(-1, keepdim=True).detach()

    def raised(tau: Tensor, exponent: float) -> Tensor:
        outside = ~allowed | (x <= tau)
        return ((x - tau).masked_fill(outside, 1) ** exponent).masked_fill(outside, 0)

    with torch.no_grad():
        tau, width = torch.full_like(x[..., :1], -1), 0.5
        for _ in range(80):
            tau, width = torch.where(raised(tau + width, power).sum(-1, True) >= 1, tau + width, tau), width / 2
        slope = power * raised(tau, power - 1).sum(-1, True).clamp_min(FLOOR)
    mass = raised(tau, power).sum(-1, True)
    tau = tau + (mass - mass.detach()) / slope  # the same value, with the gradient of the exact root
    return raised(tau, power).clamp_min(FLOOR).masked_fill(~allowed | (x <= tau), 0)


def routing_weights(q: Tensor, k: Tensor, summary_query: Tensor, real: Tensor, chunk: Tensor, s: Settings) -> Tensor:
    """`[batch, kv_head, query, chunk]`. `real` and `chunk` are `[batch, key]`: no padding, and each token's chunk."""
    queries, chunks = q.shape[2], torch.arange(-(-k.shape[2] // s.chunk_size), device=q.device)
    member = (real[:, None] & (chunk[:, None] == chunks[:, None]))[:, None]  # [batch, 1, chunk, key]
    pooling = torch.einsum("rd,brjd->brj", summary_query, k)[:, :, None] * s.scale
    summaries = pooling.masked_fill(~member, -1e30).softmax(-1) @ k

    earlier = (chunks < chunk[:, -queries:, None]) & real[:, -queries:, None] & member.any(-1)
    scores = s.gamma * s.scale * q.unflatten(1, (k.shape[1], -1)) @ summaries[:, :, None].mT
    return entmax(scores, earlier[:, None, None], s.alpha).mean(2)


def attention(q: Tensor, k: Tensor, v: Tensor, weights: Tensor, real: Tensor, chunk: Tensor, s: Settings) -> Tensor:
    """Softmax attention over each token's own chunk and those with weight, biased by the prior."""
    queries, keys = q.shape[2], k.shape[2]
    routed = weights != 0
    bias = weights.masked_fill(~routed, 1).log()
    if s.centered:
        bias = (bias - bias.sum(-1, True) / routed.sum(-1, True).clamp_min(1)) / s.sigma
    bias = bias.masked_fill(~routed, -torch.inf).take_along_dim(chunk.clamp_min(0)[:, None, None], dim=-1)
    bias = bias.masked_fill(chunk[:, None, None] == chunk[:, None, -queries:, None], 0)

    causal = torch.ones(keys, keys, dtype=torch.bool, device=q.device).tril()[-queries:]
    visible = (causal & real[:, None] & real[:, -queries:, None])[:, None, None]
    scores = s.scale * q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT + bias[:, :, None]
    pattern = scores.masked_fill(~visible, -1e30).softmax(-1) * visible
    return (pattern @ v[:, :, None]).flatten(1, 2)


def forward(q: Tensor, k: Tensor, v: Tensor, summary_query: Tensor, spans: Tensor | None, s: Settings) -> Tensor:
    real, chunk, queries, values, keys = prepare(spans, s.chunk_size, q, v, k)
    weights = routing_weights(queries, keys, summary_query.to(keys.dtype), real, chunk, s)
    return attention(queries, keys, values, weights, real, chunk, s).to(q.dtype)


def prepare(spans: Tensor | None, chunk_size: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`real` and `chunk` as above, then the tensors (the keys last) in at least float32 with padding zeroed."""
    batch, _, keys, _ = tensors[-1].shape
    positions = torch.arange(keys, device=tensors[-1].device).expand(batch, keys)
    origin, start, end = (0, 0, keys) if spans is None else spans.T[:, :, None]
    real = (positions >= start) & (positions < end)
    exact = torch.promote_types(tensors[-1].dtype, torch.float32)
    cleaned = (t.to(exact).masked_fill(~real[:, None, -t.shape[2] :, None], 0) for t in tensors)
    return real, (positions - origin) // chunk_size, *cleaned
