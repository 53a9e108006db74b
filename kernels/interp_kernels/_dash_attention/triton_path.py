"""Launches the Triton kernels for many queries, a slab at a time. triton_routing.py explains the terms."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_kernels import _triton
from interp_kernels._backends import is_capturing
from interp_kernels._dash_attention import triton_attention, triton_gradients, triton_routing
from interp_kernels._dash_attention.layout import reach, slabs
from interp_kernels._dash_attention.routing import router_backward
from interp_kernels._dash_attention.settings import Settings
from interp_kernels._dash_attention.triton_tiles import tiles_for
from interp_kernels._triton import Tile, block_for, cdiv, power_of_two

_PARTIALS = 1 / 32  # of the card's memory; the routing tables take a third as much again
_TABLE_BYTES = 32  # for each entry, with room to spare: a weight, a rank and a place in a list are 10
_FEW_TILES = 1 / 4  # for each processor; below this nothing is shared, since only lists can fill the card
_DIVIDED = 2048  # table entries that a program holds at once


def routing_weights(q: Tensor, k: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    weights = q.new_zeros((*k.shape[:2], q.shape[2], summaries.shape[2] + 1), dtype=torch.float32)
    _route(weights, None, q, k.shape[2], summaries, spans, settings)
    return weights


def forward(
    q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    out, lse, tiles = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32), tiles_for(q)

    def attend(rows: slice, keys: int) -> None:
        """A function, so that one slab's tables and partial results are freed before the next one's are made."""
        slab = Slab(q[:, :, rows], k[:, :, :keys], v, summaries, spans, settings, backward=False)
        results, tile = _strided(out[:, :, rows], lse[:, :, rows]), slab.tile
        grid = (slab.pairs * slab.tiles, cdiv(slab.tokens * slab.group, tile.rows))
        kernel, options = slab.built(triton_attention.attend_shared, tile)
        _triton.launch(kernel, grid, *results, *slab.shared, slab.tiles, *slab.inputs, **options, TOKENS=slab.tokens)
        for run in slab.runs():
            slab.for_each_list(triton_attention.attend_gathered, run)
            slab.for_each_token(triton_attention.merge, run, tiles.merge, *results)

    for rows, keys in _slabs(q, k, settings, 1):
        attend(rows, keys)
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
    expected, tiles = (gradient.float() * out).sum(-1).contiguous(), tiles_for(q)

    def add_gradients(rows: slice, keys: int) -> None:
        asking = q[:, :, rows]
        slab = Slab(asking, k[:, :, :keys], v, summaries, spans, settings, backward=True)
        upstream = (*_strided(gradient[:, :, rows]), lse[:, :, rows], *_strided(expected[:, :, rows]))
        dbias = torch.zeros_like(slab.weights)
        by_token = (*_strided(dq[:, :, rows]), dbias, slab.ranks, slab.pitch, spans, asking.shape[2], keys)
        tile = slab.fitted(tiles.key_gradients)
        blocks = slab.chunks * cdiv(settings.chunk_size, tile.block)
        inputs, options = (*slab.lists, *upstream, *slab.inputs), slab.constants(tile) | tile.options
        _triton.launch(
            triton_gradients.key_gradients, (slab.pairs * blocks,), dk, *_strided(dv), blocks, *inputs, **options
        )
        for run in slab.runs():
            slab.for_each_list(triton_gradients.partial_gradients, run, *upstream)
            slab.for_each_token(
                triton_gradients.query_gradients, run, tiles.merge, *by_token, CHUNK=settings.chunk_size
            )
        if spans is not None:  # padding may hold NaN
            asking = asking.masked_fill(reach(spans, asking.shape[2], keys, settings.chunk_size, q.device).own < 0, 0)
        assert slab.by_head is not None
        scored = slice(slab.chunks - 1)
        probabilities = slab.by_head[..., scored].transpose(2, 3)
        routed = router_backward(asking, summaries[:, :, scored], probabilities, dbias[..., scored], settings)
        dq[:, :, rows] += routed[0]
        ds[:, :, scored] += routed[1]

    for rows, keys in _slabs(q, k, settings, q.shape[1] // k.shape[1]):
        add_gradients(rows, keys)
    return dq, dk, dv, ds


class _ChunkRun(NamedTuple):
    """Consecutive segments, counted across the pairs, whose partial results are held together."""

    first: int
    last: int
    first_slot: int
    partials: tuple[Tensor, Tensor]
    """A vector and a number for each row of each slot."""


class Slab:
    """The routing of a run of queries, which are the last among the keys, and its division between the kernels."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, s: Settings, backward: bool
    ) -> None:
        (batch, heads, queries, dim), (_, kv_heads, keys, _), tiles = q.shape, k.shape, tiles_for(q)
        self._q, self._kv_heads, self._chunk_size, self._autotuned = q, kv_heads, s.chunk_size, tiles.autotuned
        self.pairs, self.group, self.chunks = batch * kv_heads, heads // kv_heads, cdiv(keys, s.chunk_size)
        self.pitch = pitch = cdiv(self.chunks, 16) * 16
        self.tile = self.fitted(tiles.shared)
        self._list_tile = self.fitted(tiles.partial_gradients if backward else tiles.gathered)
        self.tokens = max(self.tile.rows // self.group, 1)
        self.tiles = cdiv(queries, self.tokens)
        self._parts = cdiv(s.chunk_size, self._list_tile.block)
        self._blocks = self.chunks * self._parts
        self.segments = cdiv(queries * self.group, max(tiles.segment, self.group))
        self.length = cdiv(queries, self.segments)

        self.weights = q.new_empty((batch, kv_heads, queries, pitch), dtype=torch.float32)
        self.by_head = self.weights.new_zeros(batch, kv_heads, queries, self.group, pitch) if backward else None
        _route(self.weights, self.by_head, q, keys, summaries, spans, s)

        self._slot_bytes = self._parts * self.group * dim * q.element_size()
        self._is_small = self.pairs * self.segments * self.length * self.chunks * self._slot_bytes <= _budget(q) // 8
        if not self._is_small and is_capturing(q):  # a graph cannot read how many slots are needed
            least = 1
        elif self.pairs * self.tiles < _FEW_TILES * _triton.card_of(q.device).processors:
            least = self.tokens + 1
        else:
            least = math.ceil(tiles.popular * self.tokens)
        self._gathers = backward or least > 1

        sizes, lanes = (kv_heads, queries, keys), power_of_two(self.tokens)
        centres = self.weights.new_empty(self.pairs, queries)
        self.shared = tuple(q.new_empty((self.pairs, self.tiles, size), dtype=torch.int32) for size in (pitch, 1))
        self.ranks = torch.empty_like(self.weights, dtype=torch.int16 if pitch < 2**15 else torch.int32)
        self.counts = q.new_zeros(self.pairs * self.segments * self.length, dtype=torch.int32)
        _triton.launch(
            triton_routing.divide,
            (self.pairs * self.tiles,),
            *(*self.shared, self.ranks, self.counts, centres, self.weights, pitch, spans, least),
            *(self.segments * self.length, *sizes, self.tiles),
            CHUNK=s.chunk_size,
            CENTERED=s.centered,
            SHARES=not backward,
            TOKENS=self.tokens,
            LANES=lanes,
            BLOCK=min(_DIVIDED // lanes, 256),
            maxnreg=168,
        )

        self.ends = self.counts.cumsum(0)
        lists = q.new_empty((self.pairs, self.segments, pitch, self.length), dtype=torch.int32)
        self.list_lengths = lists.new_empty(lists.shape[:3])
        _triton.launch(
            triton_routing.list_tokens,
            (self.pairs * self.segments, cdiv(self.chunks, 16)),
            *(lists, self.list_lengths, self.ranks, pitch, spans, self.segments, self.length, *sizes),
            CHUNK=s.chunk_size,
            LANES=_DIVIDED // 16,
            BLOCK=16,
            maxnreg=168,
        )
        self.lists = (lists, self.list_lengths, self.segments, self.length)
        self.inputs = (*_strided(q, k, v), self.weights, centres, pitch, spans, *score_factors(s), *sizes)
        """What every attention kernel takes last."""

    def runs(self) -> Iterator[_ChunkRun]:
        """A small slab has room for every choice that it could make. A large one waits for the device to count."""
        if not self._gathers:
            return
        if self._is_small:
            firsts, slots = [0, self.pairs * self.segments], [0, len(self.counts) * self.chunks]
        else:
            ends = self.ends[self.length - 1 :: self.length].tolist()
            firsts, slots, most = [0], [0], _budget(self._q) // self._slot_bytes
            for segment, end in enumerate(ends[1:], 1):
                if end - slots[-1] > most:
                    firsts.append(segment)
                    slots.append(ends[segment - 1])
            firsts, slots = [*firsts, len(ends)], [*slots, ends[-1]]
        sizes = [end - start for start, end in pairwise(slots)]
        rows = max(sizes) * self._parts * self.group
        partials = self._q.new_empty(rows, self._q.shape[3]), self.weights.new_empty(rows)
        for first, last, first_slot, size in zip(firsts, firsts[1:], slots, sizes, strict=False):
            if size:
                yield _ChunkRun(first, last, first_slot, partials)

    def constants(self, tile: Tile) -> dict[str, Any]:
        dim, parts = self._q.shape[3], cdiv(self._chunk_size, tile.block)
        layout = {"GROUP": self.group, "CHUNK": self._chunk_size, "DIM": dim, "WIDTH": block_for(dim)}
        stages = tile.stages if tile.all_loads else None
        return layout | {"ROWS": tile.rows, "BLOCK": tile.block, "PARTS": parts, "STAGES": stages}

    def built(self, kernel: Any, tile: Tile) -> tuple[Any, dict[str, Any]]:
        """The kernel to launch, and its constants and options."""
        if self._autotuned and self._q.is_cuda and not self._is_small and not is_capturing(self._q):
            return _triton.with_best_stages(kernel, tile), self.constants(tile)
        return kernel, self.constants(tile) | tile.options

    def for_each_list(self, kernel: Any, run: _ChunkRun, *arguments: Any) -> None:
        """Launches a kernel that fills the run's slots."""
        kernel, options = self.built(kernel, self._list_tile)
        lists = (*run.partials, run.first, run.first_slot, self._blocks, *self.lists, self.ranks, self.ends)
        _triton.launch(kernel, ((run.last - run.first) * self._blocks,), *lists, *arguments, *self.inputs, **options)

    def for_each_token(self, kernel: Any, run: _ChunkRun, tile: Tile, *arguments: Any, **constants: Any) -> None:
        """Launches a kernel that joins each token's slots."""
        heads, dim = min(tile.rows, power_of_two(self.group)), self._q.shape[3]
        _triton.launch(
            kernel,
            ((run.last - run.first) * self.length, cdiv(self.group, heads)),
            *(*arguments, *run.partials, self.counts, self.ends, run.first * self.length, run.first_slot),
            *(self.segments * self.length, self._kv_heads),
            GROUP=self.group,
            DIM=dim,
            WIDTH=block_for(dim),
            PARTS=self._parts,
            HEADS=heads,
            SLOTS=tile.block,
            **constants,
            **tile.options,
        )

    def fitted(self, tile: Tile) -> Tile:
        return tile._replace(block=min(tile.block, block_for(self._chunk_size)))


def score_factors(settings: Settings) -> tuple[float, float]:
    """What turns q . k into a score in base 2, and a chunk's log-weight into its bias."""
    return settings.scale * math.log2(math.e), 1 / settings.sigma if settings.centered else 1.0


def solver_constants(settings: Settings) -> dict[str, bool]:
    return {"SQUARE": settings.alpha == 1.5, "NEWTON": settings.alpha <= 2}


def solver_arguments(settings: Settings) -> tuple[float, float]:
    """What turns q . summary into `(alpha - 1) z`, and entmax's power."""
    return settings.scale * settings.gamma * (settings.alpha - 1), 1 / (settings.alpha - 1)


def _route(
    weights: Tensor, by_head: Tensor | None, q: Tensor, keys: int, summaries: Tensor, spans: Tensor | None, s: Settings
) -> None:
    (batch, kv_heads, queries, _), tile = weights.shape, tiles_for(q).route
    heads = power_of_two(q.shape[1] // kv_heads)
    tokens = max(tile.rows // heads, 1)
    _triton.launch(
        triton_routing.route,
        (batch * kv_heads * cdiv(queries, tokens),),
        *(weights, (queries * weights.shape[3], weights.shape[3]), weights if by_head is None else by_head),
        *(int(by_head is not None), *_strided(q, summaries), spans, *solver_arguments(s)),
        *(kv_heads, queries, keys, cdiv(queries, tokens)),
        GROUP=q.shape[1] // kv_heads,
        CHUNK=s.chunk_size,
        DIM=q.shape[3],
        WIDTH=block_for(q.shape[3]),
        TOKENS=tokens,
        HEADS=heads,
        BLOCK=tile.block,
        **solver_constants(s),
        **tile.options,
    )


def _budget(q: Tensor) -> int:
    """Bytes for partial results."""
    return int(_triton.card_of(q.device).memory * _PARTIALS)


def _slabs(q: Tensor, k: Tensor, settings: Settings, tables: int) -> Iterator[tuple[slice, int]]:
    """Slabs of about one size, whose routing `tables` fit the budget."""
    per_query = k.shape[0] * k.shape[1] * cdiv(k.shape[2], settings.chunk_size) * _TABLE_BYTES * tables
    count = cdiv(q.shape[2], max(_budget(q) // per_query, 1))
    return slabs(q.shape[2], k.shape[2], cdiv(cdiv(q.shape[2], count), 64) * 64)


def _strided(*tensors: Tensor) -> list[Any]:
    return [item for tensor in tensors for item in (tensor, tensor.stride()[:3])]
