"""DashAttention in torch operations, for any device and for machines without a compiler.

Many queries go chunk by chunk, gathering the tokens that chose each. A few go the other way, and gather
their chunks' keys.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from interp_kernels._backends import exact_dtype
from interp_kernels._dash_attention import torch_decode
from interp_kernels._dash_attention.entmax import entmax
from interp_kernels._dash_attention.layout import reach, slabs
from interp_kernels._dash_attention.routing import prior_bias, router_backward
from interp_kernels._dash_attention.settings import Settings

_SLAB = 4096  # queries per sweep over the chunks: fewer pay more for torch's calls, more fall out of the cache
_ROUTED_TOGETHER = 512  # the solver makes many passes over these queries' scores
_FEW_QUERIES = 8
_HEAVY = 1e10  # a chunk this much heavier than a row's shift allows for makes the row shift again


def routing_weights(q: Tensor, k: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    weights = q.new_zeros((*k.shape[:2], q.shape[2], summaries.shape[2] + 1), dtype=exact_dtype(q))
    for rows, keys in slabs(q.shape[2], k.shape[2], _ROUTED_TOGETHER):
        probabilities = _probabilities(q[:, :, rows], keys, summaries, spans, settings)
        weights[:, :, rows, : probabilities.shape[-1]] = probabilities.mean(2)
    return weights


def forward(
    q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    if q.shape[2] == 1 and spans is None and k.shape[2] > settings.chunk_size and torch_decode.suits(k, v):
        weights = _probabilities(q, k.shape[2], summaries, None, settings).mean(2)
        return torch_decode.attend(q, k, v, weights, settings)
    out, lse = q.new_zeros(q.shape), q.new_zeros(q.shape[:3], dtype=exact_dtype(q))
    attend = _by_keys if q.shape[2] <= _FEW_QUERIES else _by_chunks
    for rows, keys in slabs(q.shape[2], k.shape[2], _SLAB):
        bias = _bias(q[:, :, rows], k[:, :, :keys], summaries, spans, settings)
        for part in _parts(q, k, rows, spans, settings):
            mixed, log_mass = attend(part.read(q, lse.dtype) * settings.scale, k, v, part.of_routing(bias), part)
            part.write(out, mixed)
            part.write(lse, log_mass)
    return out, lse


def backward(
    gradient: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    summaries: Tensor,
    spans: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, ...]:
    dq, dk, dv, ds = (lse.new_zeros(tensor.shape) for tensor in (q, k, v, summaries))
    for rows, keys in slabs(q.shape[2], k.shape[2], _SLAB):
        bias = _bias(q[:, :, rows], k[:, :, :keys], summaries, spans, settings)
        dbias = torch.zeros_like(bias)
        for part in _parts(q, k, rows, spans, settings):
            queries, upstream = part.read(q, lse.dtype) * settings.scale, part.read(gradient, lse.dtype)
            expected = (upstream * part.read(out, lse.dtype)).sum(-1, keepdim=True)
            log_mass, summed = part.read(lse, lse.dtype)[..., None], torch.zeros_like(queries)
            for chunk, tokens, shift in _choices(part.of_routing(bias), part):
                columns = part.columns(chunk)
                chunk_keys, chunk_values = k[columns].to(lse.dtype), v[columns].to(lse.dtype)
                asking, above = queries.index_select(0, tokens), upstream.index_select(0, tokens)
                weights = (asking @ chunk_keys.T).add_(shift - log_mass.index_select(0, tokens))
                if chunk >= part.chunk_of(0):
                    weights.masked_fill_(part.future(tokens, columns[2]), -torch.inf)
                errors = (above @ chunk_values.T).sub_(expected.index_select(0, tokens)).mul_(weights.exp_())
                dv[columns].addmm_(weights.flatten(0, 1).T, above.flatten(0, 1))
                dk[columns].addmm_(errors.flatten(0, 1).T, asking.flatten(0, 1))
                summed.index_add_(0, tokens, errors @ chunk_keys)
                part.of_routing(dbias)[tokens, chunk] = errors.sum((1, 2))
            part.write(dq, summed * settings.scale)
        for run, seen in slabs(bias.shape[2], keys, _ROUTED_TOGETHER):
            asking = q[:, :, rows][:, :, run]
            probabilities = _probabilities(asking, seen, summaries, spans, settings)
            chunks = probabilities.shape[-1]
            if spans is not None:  # padding may hold NaN
                asking = asking.masked_fill(
                    reach(spans, asking.shape[2], seen, settings.chunk_size, q.device).own < 0, 0
                )
            routed = router_backward(
                asking, summaries[:, :, :chunks], probabilities, dbias[:, :, run, :chunks], settings
            )
            dq[:, :, rows][:, :, run] += routed[0]
            ds[:, :, :chunks] += routed[1]
    return dq, dk, dv, ds


def _probabilities(q: Tensor, keys: int, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    """`[batch, kv_head, group, query, chunk]` for queries that are the last of `keys` tokens."""
    (batch, heads, queries, dim), kv_heads, exact = q.shape, summaries.shape[1], exact_dtype(q)
    chunks = (keys - 1) // settings.chunk_size
    grouped = q.reshape(batch * kv_heads, -1, dim).to(exact) * (settings.scale * settings.gamma * (settings.alpha - 1))
    scores = torch.bmm(grouped, summaries.narrow(2, 0, chunks).flatten(0, 1).to(exact).mT)
    scores = scores.view(batch, kv_heads, heads // kv_heads, queries, chunks)
    if not chunks:
        return scores
    if spans is None and (keys - queries) // settings.chunk_size == chunks:
        return entmax(scores, settings.alpha)
    first, own = (bound[:, :, None] for bound in reach(spans, queries, keys, settings.chunk_size, q.device))
    index = torch.arange(chunks, device=q.device)
    barred = (index < first) | (index >= own)
    return entmax(scores.masked_fill_(barred, -torch.inf), settings.alpha).masked_fill_(barred, 0)


def _bias(q: Tensor, k: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    """`[batch, kv_head, query, chunk]`: the prior of the routed chunks, and -inf elsewhere, the own chunk included."""
    chunks = (k.shape[2] - 1) // settings.chunk_size
    return prior_bias(routing_weights(q, k, summaries[:, :, :chunks], spans, settings), settings)


class _Part(NamedTuple):
    """The real queries of one slab, for one sequence and one KV head."""

    sequence: int
    kv_head: int
    heads: slice
    rows: slice
    rows_in_slab: slice
    position: int
    """Of the first query, among the keys."""
    origin: int
    start: int
    chunk_size: int

    @property
    def tokens(self) -> int:
        return self.rows.stop - self.rows.start

    def read(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """`[token, group, ...]` from `[batch, head, query, ...]`."""
        return tensor[self.sequence, self.heads, self.rows].transpose(0, 1).contiguous().to(dtype)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        tensor[self.sequence, self.heads, self.rows] = values.transpose(0, 1)

    def of_routing(self, table: Tensor) -> Tensor:
        return table[self.sequence, self.kv_head, self.rows_in_slab]

    def chunk_of(self, token: int) -> int:
        return (self.position + token - self.origin) // self.chunk_size

    def columns(self, chunk: int) -> tuple[int, int, slice]:
        """Indexes the real keys of a chunk, up to the last query."""
        first = self.origin + chunk * self.chunk_size
        last = min(first + self.chunk_size, self.position + self.tokens)
        return self.sequence, self.kv_head, slice(max(first, self.start), last)

    def owners(self, chunk: int) -> slice:
        """The queries that lie in a chunk."""
        keys = self.columns(chunk)[2]
        return slice(max(keys.start - self.position, 0), keys.stop - self.position)

    def future(self, tokens: Tensor, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=tokens.device) > (self.position + tokens)[:, None, None]


def _parts(q: Tensor, k: Tensor, rows: slice, spans: Tensor | None, settings: Settings) -> Iterator[_Part]:
    batch, kv_heads, keys, _ = k.shape
    group, cached = q.shape[1] // kv_heads, keys - q.shape[2]
    for sequence, (origin, start, end) in enumerate([(0, 0, keys)] * batch if spans is None else spans.tolist()):
        first, last = max(rows.start, start - cached), min(rows.stop, end - cached)
        real, in_slab = slice(first, last), slice(first - rows.start, last - rows.start)
        for head in range(kv_heads if first < last else 0):
            heads = slice(head * group, (head + 1) * group)
            yield _Part(sequence, head, heads, real, in_slab, cached + first, origin, start, settings.chunk_size)


def _choices(bias: Tensor, part: _Part, own: bool = True) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each chosen chunk, with the tokens that chose it and their biases `[token, 1, 1]`."""
    by_chunk = bias.T.clone(memory_format=torch.contiguous_format)
    if own:
        for chunk in range(part.chunk_of(0), part.chunk_of(part.tokens - 1) + 1):
            by_chunk[chunk, part.owners(chunk)] = 0
    chunks, tokens = (by_chunk != -torch.inf).nonzero().T.contiguous()
    counts = chunks.bincount().tolist()
    choices = zip(tokens.split(counts), by_chunk[chunks, tokens][:, None, None].split(counts), strict=True)
    return ((chunk, tokens, shift) for chunk, (tokens, shift) in enumerate(choices) if len(tokens))


def _by_chunks(queries: Tensor, k: Tensor, v: Tensor, bias: Tensor, part: _Part) -> tuple[Tensor, Tensor]:
    """A running softmax whose shift is the own chunk's top score, and moves only if a sum would grow too large."""
    mixed = torch.empty_like(queries)
    top, mass = torch.empty_like(queries[..., :1]), torch.empty_like(queries[..., :1])
    every_token = torch.arange(part.tokens, device=k.device)
    for chunk in range(part.chunk_of(0), part.chunk_of(part.tokens - 1) + 1):
        columns, owners = part.columns(chunk), part.owners(chunk)
        scores = queries[owners] @ k[columns].to(queries.dtype).T
        scores.masked_fill_(part.future(every_token[owners], columns[2]), -torch.inf)
        top[owners] = scores.amax(-1, keepdim=True)
        mass[owners] = scores.sub_(top[owners]).exp_().sum(-1, keepdim=True)
        mixed[owners] = scores @ v[columns].to(queries.dtype)
    for chunk, tokens, shift in _choices(bias, part, own=False):
        columns = part.columns(chunk)
        asking, keys = queries.index_select(0, tokens), k[columns].to(queries.dtype).T
        weights = (asking @ keys).add_(shift - top.index_select(0, tokens)).exp_()
        added = weights.sum(-1, keepdim=True)
        if not added.max() < _HEAVY:
            scores = asking @ keys + shift
            raised = torch.maximum(top[tokens], scores.amax(-1, keepdim=True))
            shrink = (top[tokens] - raised).exp_()
            top[tokens], mass[tokens], mixed[tokens] = raised, mass[tokens] * shrink, mixed[tokens] * shrink
            weights = scores.sub_(raised).exp_()
            added = weights.sum(-1, keepdim=True)
        mass.index_add_(0, tokens, added)
        mixed.index_add_(0, tokens, weights @ v[columns].to(queries.dtype))
    return mixed.div_(mass), (top + mass.log())[..., 0]


def _by_keys(queries: Tensor, k: Tensor, v: Tensor, bias: Tensor, part: _Part) -> tuple[Tensor, Tensor]:
    """One softmax over the keys of every chunk that any of the queries chose."""
    size, stop = part.chunk_size, part.position + part.tokens
    for token in range(part.tokens):
        bias[token, part.chunk_of(token)] = 0
    chunks = (bias != -torch.inf).any(0).nonzero()
    columns = (chunks * size + torch.arange(part.origin, part.origin + size, device=k.device)).flatten()
    last = len(columns) - (part.origin - stop) % size
    first = max(part.start - int(columns[0]), 0)
    columns, shift = columns[first:last], bias[:, chunks].expand(-1, -1, size).flatten(1)[:, None, first:last]
    scores = (queries @ k[part.sequence, part.kv_head].index_select(0, columns).to(queries.dtype).T).add_(shift)
    if part.tokens > 1:
        scores.masked_fill_(columns > torch.arange(part.position, stop, device=k.device)[:, None, None], -torch.inf)
    weights = scores.softmax(-1)
    mixed = weights @ v[part.sequence, part.kv_head].index_select(0, columns).to(queries.dtype)
    return mixed, scores.amax(-1) - weights.amax(-1).log_()
