"""One key per chunk, and the cache that keeps them while decoding."""

import torch
from torch import Tensor

from interp_kernels._backends import exact_dtype
from interp_kernels._dash_attention.settings import Settings
from interp_kernels._errors import KernelError


def summarise(k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings, first: int = 0) -> Tensor:
    """`[batch, kv_head, chunk, d]` for the chunks from `first` on, but for the last, to which nothing can route."""
    size, exact = settings.chunk_size, exact_dtype(k)
    chunks = (k.shape[2] - 1) // size - first
    if spans is None:
        keys, padding = k[:, :, first * size : (first + chunks) * size], None
    else:
        origin, start, end = spans.T[:, :, None]
        positions = origin + torch.arange(first * size, (first + chunks) * size, device=k.device)
        padding = ((positions < start) | (positions >= end))[:, None]
        index = positions.clamp_max(k.shape[2] - 1)[:, None, :, None].expand(-1, k.shape[1], -1, k.shape[3])
        keys = k.gather(2, index).masked_fill(padding[..., None], 0)
    keys = keys.to(exact)
    scores = (keys @ (summary_query.to(exact) * settings.scale)[:, :, None])[..., 0]
    if padding is not None:
        scores = scores.masked_fill(padding, torch.finfo(exact).min)
    weights = scores.unflatten(2, (chunks, 1, size)).softmax(-1)
    return (weights @ keys.unflatten(2, (chunks, size)))[:, :, :, 0].to(k.dtype)


class SummaryCache:
    """`dash_attention(q, k, v, u, cache=cache)` summarises only the chunks that earlier calls have not.

    One cache serves one layer and one batch. It takes the keys before the queries to be those it saw last
    time, so a prefill, a repeated step and a cropped KV cache need no care; after reordering the batch, call
    `reorder`. It starts afresh when the summary query, chunk size, scale or padding changes.
    """

    def __init__(self) -> None:
        self.summaries: Tensor | None = None
        """`[batch, kv_head, chunk, d]`. Chunks without real tokens hold zeros."""
        self._keys = 0
        self._spans: list[list[int]] = []
        self._recipe: tuple = ()
        self._summary_query: Tensor | None = None

    def reorder(self, rows: Tensor) -> None:
        """Follows `k = k[rows]`, as in beam search."""
        if self.summaries is not None:
            self.summaries = self.summaries[rows.to(self.summaries.device)]
            self._spans = [self._spans[row] for row in rows.tolist()]

    def update(self, k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings, new: int) -> Tensor:
        """The summaries of `k`, whose last `new` tokens have not been seen. `spans` may be on the CPU."""
        batch, heads, keys, dim = k.shape
        size, old = settings.chunk_size, min(self._keys, keys - new + 1)
        held, rows = self.summaries, [[0, 0]] * batch if spans is None else spans[:, :2].tolist()
        if held is not None and keys > new and (held.shape[0], held.shape[1], held.shape[3]) != (batch, heads, dim):
            raise KernelError(
                f"This cache holds summaries {list(held.shape)}, which do not continue into keys {list(k.shape)}. "
                "Use one SummaryCache for each layer and batch."
            )
        version = 0 if summary_query.is_inference() else summary_query._version
        recipe = (size, settings.scale, k.dtype, k.device, summary_query.data_ptr(), summary_query.stride(), version)
        tracked = torch.is_grad_enabled() and (k.requires_grad or summary_query.requires_grad)
        if held is None or tracked or keys == new or recipe != self._recipe or rows != self._spans:
            held = summarise(k, summary_query, None if spans is None else spans.to(k.device), settings)
        else:
            origins = {origin for origin, _ in rows}
            done = [max(old - 1 - origin, 0) // size for origin in origins]
            due = [max(keys - 1 - origin, 0) // size for origin in origins]
            if done != due or held.shape[2] != (keys - 1) // size:
                fresh = summarise(k, summary_query, None if spans is None else spans.to(k.device), settings, min(done))
                held = torch.cat([held[:, :, : min(done)], fresh], dim=2)
        self.summaries = held.detach() if tracked else held
        self._keys, self._spans, self._recipe = keys, rows, recipe
        self._summary_query = summary_query  # held, so that no other tensor takes its address
        return held
