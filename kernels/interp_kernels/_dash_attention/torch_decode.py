"""The torch path's decode step on a CPU: one gather for all heads, then torch's fused attention."""

import torch
from torch import Tensor

from interp_kernels._dash_attention.routing import prior_bias
from interp_kernels._dash_attention.settings import Settings

# The kernel behind scaled_dot_product_attention, which also returns the log-sum-exp that a backward pass needs.
_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def suits(k: Tensor, v: Tensor) -> bool:
    """Whether keys and values can be read as tables of tokens with one numbering, as in any usual KV cache."""
    strides = k.stride()
    return k.is_cpu and strides == v.stride() and not any(stride % k.shape[3] for stride in strides[:3])


def attend(q: Tensor, k: Tensor, v: Tensor, weights: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """`weights` is `[batch, kv_head, 1, candidate]`. Heads that chose fewer chunks than others get masked spares."""
    (batch, kv_heads, keys, dim), size, own = k.shape, settings.chunk_size, weights.shape[3]
    count = max(weights.count_nonzero(3).view(-1).tolist())
    weights, chunks = weights.topk(count, sorted=False)
    length = keys - (own - count) * size
    bias = torch.constant_pad_nd(prior_bias(weights, settings), (0, 1)).repeat_interleave(size, 3).narrow(3, 0, length)

    per_sequence, per_head, per_token = (stride // dim for stride in k.stride()[:3])
    firsts = [sequence * per_sequence + head * per_head for sequence in range(batch) for head in range(kv_heads)]
    within = torch.tensor(firsts, device="cpu").view(-1, 1, 1).add(torch.arange(size, device="cpu"), alpha=per_token)
    tokens = within.add(torch.constant_pad_nd(chunks, (0, 1), own).view(-1, count + 1, 1), alpha=size * per_token)
    tokens = tokens.flatten(1).narrow(1, 0, length).flatten()
    table = (firsts[-1] + (keys - 1) * per_token + 1, dim), (dim, 1)
    k, v = (t.as_strided(*table).index_select(0, tokens).view(batch, kv_heads, -1, dim).to(bias.dtype) for t in (k, v))
    out, lse = _fused(q.reshape(batch, kv_heads, -1, dim).to(bias.dtype), k, v, attn_mask=bias, scale=settings.scale)
    return out.reshape(q.shape).to(q.dtype).contiguous(), lse.reshape(q.shape[:3]).contiguous()
