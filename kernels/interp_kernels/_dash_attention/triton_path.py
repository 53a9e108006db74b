"""Launches the Triton kernels, a slab of queries at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from interp_kernels import _triton
from interp_kernels._dash_attention import triton_attention, triton_routing
from interp_kernels._dash_attention.layout import reach, slabs
from interp_kernels._dash_attention.routing import router_backward
from interp_kernels._dash_attention.settings import Settings

_TABLE = 2**26  # routing scores held at once: 256 MiB
_MOST_SHARES = 64
_STREAMED = 2048  # table entries that a routing program holds in registers


class _Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int


def _tiling(q: Tensor, k: Tensor, settings: Settings, backward: bool) -> _Tiling:
    """The largest tiles found to compile without spills, and within 99 KiB of shared memory (the least of any sm_8x).

    They were chosen from the compiler's reports, not from timings.
    """
    width, few = _triton.block_for(q.shape[3]), q.shape[2] * q.shape[1] // k.shape[1] <= 16
    if q.dtype == torch.float32 or width > 128:
        rows, block, warps, stages = 16, 16, 8, 1
    elif backward:
        rows, block, warps, stages = 32, 32, 8, 2
    else:
        rows, block, warps, stages = 64, 64, 4 if (few or width <= 64) and settings.chunk_size <= 64 else 8, 2
    return _Tiling(16 if few else rows, min(block, _triton.block_for(settings.chunk_size)), warps, stages)


class _Slab:
    """The routing of a run of queries, which are the last of `keys` tokens."""

    def __init__(self, q: Tensor, keys: int, summaries: Tensor, spans: Tensor | None, s: Settings, tiling: _Tiling):
        batch, heads, queries, dim = q.shape
        kv_heads = summaries.shape[1]
        pairs, group = batch * kv_heads, heads // kv_heads
        self.chunks = cdiv(keys, s.chunk_size)
        self.pairs, self.tiles = pairs, cdiv(queries * group, tiling.rows)
        pitch = cdiv(self.chunks, 16) * 16
        self.table = q.new_empty((batch, kv_heads, queries, group, pitch), dtype=torch.float32)
        self.weights = self.table.new_empty(batch, kv_heads, queries, pitch)
        centres = self.table.new_empty(pairs, queries)
        self.lists = tuple(q.new_empty((pairs, self.tiles, size), dtype=torch.int32) for size in (pitch, 1))

        sizes, layout = (kv_heads, queries, keys), {"GROUP": group, "CHUNK": s.chunk_size}
        head = {"DIM": dim, "WIDTH": _triton.block_for(dim)}
        # Scores and entmax ignore `tiling`: the backward pass must round them as the forward pass did.
        if self.chunks > 1:
            rows, block = (16, 16) if head["WIDTH"] * q.element_size() > 256 else (32, 32)
            runs, factor = cdiv(queries * group, rows), s.scale * s.gamma * (s.alpha - 1)
            _triton.launch(
                triton_routing.score,
                (pairs * runs, cdiv(self.chunks - 1, block)),
                *(self.table, pitch, *_strided(q, summaries), factor, *sizes, runs),
                **layout,
                **head,
                ROWS=rows,
                BLOCK=block,
            )
        rows = 1 if queries == 1 else 16  # a decode step has few rows, and needs them side by side
        runs = cdiv(queries * group, rows)
        _triton.launch(
            triton_routing.entmax,
            (pairs * runs,),
            *(self.table, pitch, spans, 1 / (s.alpha - 1), *sizes, runs),
            **layout,
            SQUARE=s.alpha == 1.5,
            NEWTON=s.alpha <= 2,
            ROWS=rows,
            BLOCK=_STREAMED // rows,
        )
        tokens = 1 if queries == 1 else next_power_of_2(cdiv(tiling.rows, group) + (tiling.rows % group > 0))
        _triton.launch(
            triton_routing.select,
            (pairs * self.tiles,),
            *(self.table, pitch, self.weights, centres, *self.lists, spans, *sizes, self.tiles),
            **layout,
            CENTERED=s.centered,
            ROWS=tiling.rows,
            TOKENS=tokens,
            BLOCK=_STREAMED // max(tokens, 2),
        )

        self.arguments = (
            self.weights,
            centres,
            pitch,
            spans,
            s.scale,
            1 / s.sigma if s.centered else 1.0,
            *sizes,
            self.tiles,
        )
        """What every attention kernel takes after q, k and v."""
        self.parts = cdiv(s.chunk_size, tiling.block)
        self.constants = {**layout, **head, "ROWS": tiling.rows, "BLOCK": tiling.block, "PARTS": self.parts}
        self.constants |= {"num_warps": tiling.warps, "num_stages": tiling.stages, **_triton.ALL_REGISTERS}


def routing_weights(q: Tensor, k: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    weights = q.new_zeros((*k.shape[:2], q.shape[2], summaries.shape[2] + 1), dtype=torch.float32)
    for rows, keys in _slabs(q, k, settings):
        slab = _Slab(q[:, :, rows], keys, summaries, spans, settings, _tiling(q, k, settings, backward=False))
        weights[:, :, rows, : slab.chunks] = slab.weights[..., : slab.chunks]
    return weights


def forward(
    q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    for rows, keys in _slabs(q, k, settings):
        slab = _Slab(q[:, :, rows], keys, summaries, spans, settings, _tiling(q, k, settings, backward=False))
        programs, shares = slab.pairs * slab.tiles, 1
        if rows == slice(0, q.shape[2]):  # too few tiles to fill the GPU share out their chunks
            shares = max(min(4 * _triton.processors(q) // programs, slab.chunks // 4, _MOST_SHARES), 1)
        if shares == 1:
            parts, part_lses = out[None, :, :, rows], lse[None, :, :, rows]
        else:
            parts, part_lses = lse.new_empty(shares, *out.shape), lse.new_empty(shares, *lse.shape)
        _triton.launch(
            triton_attention.attend,
            (programs, shares),
            *(
                parts,
                (*parts.stride()[1:4], parts.stride(0)),
                part_lses,
                (*part_lses.stride()[1:], part_lses.stride(0)),
            ),
            *(shares, *_strided(q[:, :, rows], k, v), *slab.arguments, *slab.lists),
            **slab.constants,
        )
        if shares > 1:
            _triton.launch(
                triton_attention.merge,
                (lse.numel(),),
                *(out, lse, parts, part_lses, shares, lse.numel()),
                DIM=q.shape[3],
                WIDTH=_triton.block_for(q.shape[3]),
                SHARES=_MOST_SHARES,
                num_warps=8,
            )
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
    expected = (gradient.float() * out.float()).sum(-1).contiguous()
    for rows, keys in _slabs(q, k, settings):
        asking = q[:, :, rows]
        slab = _Slab(asking, keys, summaries, spans, settings, _tiling(q, k, settings, backward=True))
        shared = (*_strided(gradient[:, :, rows]), lse[:, :, rows], expected[:, :, rows], lse.stride())
        shared = (*shared, *_strided(asking, k, v), *slab.arguments)
        dbias, blocks = torch.zeros_like(slab.table), slab.chunks * slab.parts
        _triton.launch(
            triton_attention.query_gradients,
            (slab.pairs * slab.tiles,),
            *(*_strided(dq[:, :, rows]), dbias, *shared, *slab.lists),
            **slab.constants,
        )
        _triton.launch(
            triton_attention.key_gradients, (slab.pairs * blocks,), dk, *_strided(dv), blocks, *shared, **slab.constants
        )
        if spans is not None:  # padding may hold NaN
            asking = asking.masked_fill(reach(spans, asking.shape[2], keys, settings.chunk_size, q.device).own < 0, 0)
        scored = slice(slab.chunks - 1)
        probabilities = slab.table[..., scored].transpose(2, 3)
        routed = router_backward(asking, summaries[:, :, scored], probabilities, dbias[..., scored].sum(3), settings)
        dq[:, :, rows] += routed[0]
        ds[:, :, scored] += routed[1]
    return dq, dk, dv, ds


def _slabs(q: Tensor, k: Tensor, settings: Settings) -> Iterator[tuple[slice, int]]:
    per_query = q.shape[0] * q.shape[1] * cdiv(k.shape[2], settings.chunk_size)
    return slabs(q.shape[2], k.shape[2], max(_TABLE // per_query // 64, 1) * 64)


def _strided(*tensors: Tensor) -> list[Any]:
    return [item for tensor in tensors for item in (tensor, tensor.stride()[:3])]
