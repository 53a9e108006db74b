"""The maths that fitting and the top-k baseline need, for one unpadded sequence."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_SLAB = 512  # queries under one mask
_GOLDEN = (5**0.5 - 1) / 2


def chunk_scores(
    query: Float[Tensor, "head query d"],
    key: Float[Tensor, "kv_head key d"],
    summary_query: Float[Tensor, "kv_head d"],
    scale: float,
    chunk_size: int,
) -> Float[Tensor, "kv_head group query chunk"]:
    """What the router sees before gamma, for all chunks but the last. Unlike the kernel's, it has a gradient."""
    chunks = key[:, : (key.shape[1] - 1) // chunk_size * chunk_size].unflatten(1, (-1, chunk_size))
    pooling = (chunks.flatten(1, 2) @ summary_query[:, :, None] * scale).view(chunks.shape[:3]).softmax(-1)
    summaries = (pooling[:, :, None] @ chunks)[:, :, 0]
    return (query.unflatten(0, (len(key), -1)).flatten(1, 2) @ summaries.mT * scale).unflatten(1, (-1, query.shape[1]))


def chunk_mass(
    query: Float[Tensor, "head query d"],
    positions: Int[Tensor, "query"],
    key: Float[Tensor, "kv_head key d"],
    scale: float,
    chunk_size: int,
) -> Float[Tensor, "kv_head group query chunk"]:
    """The dense attention that each query gives to each chunk before its own."""
    scores = query.unflatten(0, (len(key), -1)) @ key[:, None].mT * scale
    columns = torch.arange(key.shape[1], device=key.device)
    pattern = scores.masked_fill_(columns > positions[:, None], -torch.inf).softmax(-1)
    pattern = pattern.masked_fill_(columns >= positions[:, None] // chunk_size * chunk_size, 0)
    return pattern[..., : (key.shape[1] - 1) // chunk_size * chunk_size].unflatten(-1, (-1, chunk_size)).sum(-1)


def top_k_selection(
    scores: Float[Tensor, "kv_head group query chunk"], chunk_size: int, sparsity: float
) -> Bool[Tensor, "kv_head query chunk"]:
    """Each token's own chunk, and the k earlier ones with the most softmax weight in its group.

    k is the same for all tokens, but that a whole number rarely gives the sparsity: an evenly spread share
    of the tokens then takes one more.
    """
    tokens = torch.arange(scores.shape[2], device=scores.device)
    own, chunks = tokens // chunk_size, torch.arange(scores.shape[3] + 1, device=scores.device)
    spread, wanted = (tokens.cpu().double() * _GOLDEN % 1).to(scores), (1 - sparsity) * int((own + 1).sum())
    low, high = 0.0, float(len(chunks))
    for _ in range(30):
        k = (low + high) / 2
        low, high = (k, high) if int((own.minimum((k + spread).long()) + 1).sum()) < wanted - 0.5 else (low, k)

    later = chunks[:-1] >= own[:, None]
    weights = scores.masked_fill(later, torch.finfo(scores.dtype).min).log_softmax(-1).logsumexp(1)
    ranks = weights.masked_fill(later, -torch.inf).argsort(-1, descending=True).argsort(-1)
    chosen = ranks < own.minimum((high + spread).long())[:, None]
    return torch.nn.functional.pad(chosen, (0, 1)) | (chunks == own[:, None])


def attend_to(
    query: Float[Tensor, "head query d"],
    key: Float[Tensor, "kv_head key d"],
    value: Float[Tensor, "kv_head key d"],
    selected: Bool[Tensor, "kv_head query chunk"],
    scale: float,
    chunk_size: int,
) -> Float[Tensor, "head query d"]:
    """Causal attention to the selected chunks. It is masked, not skipped, so it is no faster than dense."""
    grouped, positions, parts = query.unflatten(0, (len(key), -1)), torch.arange(key.shape[1], device=key.device), []
    for rows in positions.split(_SLAB):
        first, last = int(rows[0]), int(rows[-1]) + 1
        mask = selected[:, first:last].repeat_interleave(chunk_size, -1)[..., :last] & (
            positions[:last] <= rows[:, None]
        )
        tensors = grouped[:, :, first:last], key[:, None, :last], value[:, None, :last]
        parts.append(scaled_dot_product_attention(*tensors, mask[:, None], scale=scale, enable_gqa=True))
    return torch.cat(parts, 2).flatten(0, 1)
