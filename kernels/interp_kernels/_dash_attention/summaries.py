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
    weights = scores.view(*k.shape[:2], chunks, 1, size).softmax(-1)
    return (weights @ keys.view(*k.shape[:2], chunks, size, k.shape[3]))[:, :, :, 0].to(k.dtype)


class SummaryCache:
    """`dash_attention(q, k, v, u, cache=cache)` summarises only the chunks that earlier calls have not.

    One cache serves one layer and one batch. It takes the keys before the queries to be those it saw last
    time, so a prefill, a repeated step and a cropped KV cache need no care; after reordering the batch, call
    `reorder`. It starts afresh when the summary query, chunk size, scale or padding changes. On a CPU it also
    does when the last key that it summarised is no longer there, as when two layers share it. On a GPU that
    comparison would wait for the device in every step, and is not made.
    """

    def __init__(self) -> None:
        self.summaries: Tensor | None = None
        """`[batch, kv_head, chunk, d]`. Chunks without real tokens hold zeros."""
        self._keys = 0
        self._shape = (0, 0, 0)
        self._starts: list[list[int]] | None = None
        self._recipe: tuple = ()
        self._summary_query: Tensor | None = None
        self._column = -1
        """The last key that any summary includes."""
        self._marks: Tensor | None = None
        """`[batch, kv_head, mark, d]`: that key and one from each chunk before it, of which a crop leaves some."""

    def reorder(self, rows: Tensor) -> None:
        """Follows `k = k[rows]`, as in beam search."""
        if self.summaries is not None:
            self.summaries = self.summaries[rows.to(self.summaries.device)]
            self._marks = None if self._marks is None else self._marks[rows.cpu()]
            self._shape = (len(rows), *self._shape[1:])
            self._starts = self._starts and [self._starts[row] for row in rows.tolist()]

    def _update(self, k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings, new: int) -> Tensor:
        """The summaries of `k`, whose last `new` tokens have not been seen. `spans` may be on the CPU."""
        batch, heads, keys, dim = k.shape
        size, held = settings.chunk_size, self.summaries
        starts = None if spans is None else spans[:, :2].tolist()
        version = 0 if summary_query.is_inference() else summary_query._version
        recipe = (size, settings.scale, k.dtype, k.device, summary_query.data_ptr(), summary_query.stride(), version)
        tracked = torch.is_grad_enabled() and (k.requires_grad or summary_query.requires_grad)
        if held is not None and keys > new and self._shape != (batch, heads, dim):
            raise KernelError(
                f"This cache holds summaries {list(held.shape)}, which do not continue into keys {list(k.shape)}. "
                "Use one SummaryCache for each layer and batch."
            )
        changed = tracked or keys == new or recipe != self._recipe or starts != self._starts
        if held is None or changed or not self._continues(k, keys - new, size):
            held = summarise(k, summary_query, None if spans is None else spans.to(k.device), settings)
            self._shape, self._starts, self._recipe = (batch, heads, dim), starts, recipe
            self._summary_query = summary_query  # held, so that no other tensor takes its address
        elif (first := self._first_stale(keys, new, size)) is not None:
            fresh = summarise(k, summary_query, None if spans is None else spans.to(k.device), settings, first)
            held = torch.cat([held[:, :, :first], fresh], dim=2)
        if held is not self.summaries:
            self._column = max(keys - 2 - (keys - 1 - origin) % size for origin, _ in starts or [[0, 0]])
            self._marks = k[:, :, self._column % size : self._column + 1 : size].detach().clone() if k.is_cpu else None
        self.summaries, self._keys = held.detach() if tracked else held, keys
        return held

    def _continues(self, k: Tensor, old: int, size: int) -> bool:
        """Whether the last marked key among the `old` ones is as it was."""
        first = self._column % size
        mark = (min(self._column, old - 1) - first) // size
        if self._marks is None or mark < 0:
            return True
        return torch.equal(k.select(2, first + mark * size), self._marks.select(2, mark))

    def _first_stale(self, keys: int, new: int, size: int) -> int | None:
        """The first chunk whose summary some sequence lacks, or None if the held ones are just those needed."""
        old = min(self._keys, keys - new + 1)  # a call summarises nothing that includes its last key
        same_count = (self._keys - 1) // size == (keys - 1) // size
        if self._starts is None:
            return None if same_count and (old - 1) // size == (keys - 1) // size else (old - 1) // size
        done, due = ([max(end - 1 - origin, 0) // size for origin, _ in self._starts] for end in (old, keys))
        return None if same_count and done == due else min(done)
