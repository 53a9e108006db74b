"""A chunk's summary, which is its keys pooled by the summary query, and keeping them as the keys grow."""

import torch
from torch import Tensor

from interp_kernels._backends import exact_dtype
from interp_kernels._dash_attention.layout import Padding
from interp_kernels._dash_attention.settings import Settings


def summarise(
    k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings, first: int = 0, stop: int | None = None
) -> Tensor:
    """`[batch, kv_head, chunk, d]` for the chunks from `first` on. By default not the last, which none can choose."""
    size, exact = settings.chunk_size, exact_dtype(k)
    chunks = ((k.shape[2] - 1) // size if stop is None else stop) - first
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
    weights = scores.view(*k.shape[:2], chunks, 1, size).softmax(-1)
    return (weights @ keys.view(*k.shape[:2], chunks, size, k.shape[3]))[:, :, :, 0].to(k.dtype)


class GrowingSummaries:
    """The summaries of keys that are only added to, under one summary query, chunk grid and scale."""

    def __init__(self, summary_query: Tensor, padding: Padding, from_first_token: bool, settings: Settings) -> None:
        self.summary_query = summary_query.detach().clone(memory_format=torch.contiguous_format)
        self._recipe, self._settings = _recipe(padding, from_first_token, settings), settings
        rows = [(start * from_first_token, start, end) for start, end in padding]
        self.spans = torch.tensor(rows, device="cpu").to(summary_query.device, non_blocking=True) if rows else None
        self._origins = {origin for origin, *_ in rows} or {0}
        self.memory: Tensor | None = None
        """`[batch, kv_head, chunk, d]`, with room for every chunk that the keys have room for."""
        self.length = 0
        """Every chunk that lies within so many keys has been summarised."""
        self._next = 0
        """No chunk is completed before there are so many keys."""

    def are_for(self, summary_query: Tensor, padding: Padding, from_first_token: bool, settings: Settings) -> bool:
        own = self.summary_query
        same = self._recipe == _recipe(padding, from_first_token, settings) and own.dtype == summary_query.dtype
        return same and torch.equal(own, summary_query)

    def extend(self, keys: Tensor, length: int) -> None:
        """Summarises the chunks that have been completed within the first `length` of `keys`."""
        size, held = self._settings.chunk_size, self.memory
        if self.memory is None or self.memory.shape[2] <= keys.shape[2] // size:
            with torch.inference_mode(False):
                self.memory = keys.new_zeros(*keys.shape[:2], keys.shape[2] // size + 1, keys.shape[3])
            if held is not None:
                self.memory[:, :, : held.shape[2]] = held
        if self.length <= length < self._next:
            self.length = length
            return
        counts = [(max(self.length - origin, 0) // size, max(length - origin, 0) // size) for origin in self._origins]
        if missing := [(done, due) for done, due in counts if done < due]:
            first, stop = min(done for done, _ in missing), max(due for _, due in missing)
            made = summarise(keys[:, :, :length], self.summary_query, self.spans, self._settings, first, stop)
            self.memory[:, :, first:stop] = made
        self._next = min(origin + (due + 1) * size for origin, (_, due) in zip(self._origins, counts, strict=True))
        self.length = length

    def crop(self, length: int) -> None:
        self.length, self._next = min(self.length, length), 0

    def of(self, length: int) -> Tensor:
        """Those that `summarise` would give for so many keys, which may be one more than have been seen."""
        assert self.memory is not None
        return self.memory.narrow(2, 0, max(length - 1, 0) // self._settings.chunk_size)


def _recipe(padding: Padding, from_first_token: bool, settings: Settings) -> tuple:
    return padding, from_first_token and any(start for start, _ in padding), settings.chunk_size, settings.scale
