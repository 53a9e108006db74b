"""Triton kernels that attend to the routed chunks, forward and backward. triton_routing.py explains the layout.

A tile walks the chunks that any of its tokens chose, and a bias of -inf hides a chunk from the others.
A chunk is read in `PARTS` blocks of `BLOCK` keys.
"""

import triton
import triton.language as tl

from interp_kernels._dash_attention.triton_routing import (
    INF,
    SIZES,
    key_offsets,
    load_rows,
    own_chunks,
    row_offsets,
    span_of,
    split_id,
    store_rows,
)
from interp_kernels._triton import dot, steps


@triton.jit
def _keys_of(chunk: tl.tensor, part: tl.tensor, span: tl.tuple, CHUNK: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The positions of a block's keys, and which are real and in the chunk."""
    within = part * BLOCK + tl.arange(0, BLOCK)
    key = span[0] + chunk * CHUNK + within
    return key, (within < CHUNK) & (key >= span[1]) & (key < span[2])


@triton.jit
def _bias(weight: tl.tensor, centre: tl.tensor, strength: float, is_own: tl.tensor) -> tl.tensor:
    prior = (tl.log(tl.where(weight != 0, weight, 1.0)) - centre) * strength
    return tl.where(is_own, 0.0, tl.where(weight != 0, prior, -INF))


@triton.jit
def _scores(
    asking: tl.tensor, keys: tl.tensor, scale: float, bias: tl.tensor, position: tl.tensor, key: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:  # fmt: skip
    visible = real[None, :] & (key[None, :] <= position[:, None]) & (bias[:, None] != -INF)
    return tl.where(visible, dot(asking, tl.trans(keys)) * scale + bias[:, None], -INF)


@triton.jit(do_not_specialize=(*SIZES, "shares"))
def attend(
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor, lse_strides: tl.tuple, shares: int,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int, tiles: int, chosen: tl.tensor, counts: tl.tensor,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax over one share of the tile's chunks. The last stride of out and lse is the share's."""
    pair, tile = split_id(tiles)
    share = tl.program_id(1)
    row, span = tile * ROWS + tl.arange(0, ROWS), span_of(spans, pair, kv_heads, keys)
    own, line = own_chunks(row // GROUP, span, queries, keys, CHUNK), pair * queries + row // GROUP
    position = keys - queries + (row // GROUP).to(tl.int32)
    asking = load_rows(q + row_offsets(q_strides, pair, row, kv_heads, GROUP), own >= 0, DIM, WIDTH)
    centre = tl.load(centres + line, own >= 0, other=0.0)

    top, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for index in steps(share, tl.load(counts + pair * tiles + tile) * PARTS, shares):
        chunk = tl.load(chosen + (pair * tiles + tile) * pitch + index // PARTS)
        key, real = _keys_of(chunk, index % PARTS, span, CHUNK, BLOCK)
        block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
        values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        bias = _bias(tl.load(weights + line * pitch + chunk, own >= 0, other=0.0), centre, strength, own == chunk)
        scores = _scores(asking, block, scale, bias, position, key, real)
        raised = tl.maximum(top, tl.max(scores, 1))
        pattern, shrink = tl.exp(scores - raised[:, None]), tl.exp(top - raised)
        top, mass = raised, mass * shrink + tl.sum(pattern, 1)
        mixed = dot(pattern.to(values.dtype), values, mixed * shrink[:, None])

    mass, in_slab = tl.where(mass == 0, 1.0, mass), row < queries * GROUP
    rows = out + share.to(tl.int64) * out_strides[3] + row_offsets(out_strides, pair, row, kv_heads, GROUP)
    store_rows(rows, tl.where(own[:, None] >= 0, mixed / mass[:, None], 0.0), in_slab, DIM, WIDTH)
    rows = lse + share.to(tl.int64) * lse_strides[3] + row_offsets(lse_strides, pair, row, kv_heads, GROUP)
    tl.store(rows, top + tl.log(mass), in_slab)


@triton.jit(do_not_specialize=("shares", "rows"))
def merge(
    out: tl.tensor, lse: tl.tensor, parts: tl.tensor, part_lses: tl.tensor, shares: int, rows: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """Joins one row's shares. All four tensors are contiguous."""
    row, share, column = tl.program_id(0).to(tl.int64), tl.arange(0, SHARES).to(tl.int64), tl.arange(0, WIDTH)
    logs = tl.load(part_lses + share * rows + row, share < shares, other=-INF)
    top = tl.max(logs)
    weight = tl.exp(logs - top)
    mixed = tl.sum(weight[:, None] * load_rows(parts + (share * rows + row) * DIM, share < shares, DIM, WIDTH), 0)
    tl.store(out + row * DIM + column, mixed / tl.sum(weight), column < DIM)
    tl.store(lse + row, top + tl.log(tl.sum(weight)))


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    dq: tl.tensor, dq_strides: tl.tuple, dbias: tl.tensor,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int, tiles: int, chosen: tl.tensor, counts: tl.tensor,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a tile's queries and of each row's biases. `expected` is out . gradient, laid out as lse."""
    pair, tile = split_id(tiles)
    row, span = tile * ROWS + tl.arange(0, ROWS), span_of(spans, pair, kv_heads, keys)
    own, line = own_chunks(row // GROUP, span, queries, keys, CHUNK), pair * queries + row // GROUP
    position, live = keys - queries + (row // GROUP).to(tl.int32), own >= 0
    asking = load_rows(q + row_offsets(q_strides, pair, row, kv_heads, GROUP), live, DIM, WIDTH)
    above = load_rows(gradient + row_offsets(gradient_strides, pair, row, kv_heads, GROUP), live, DIM, WIDTH)
    places = row_offsets(lse_strides, pair, row, kv_heads, GROUP)
    log_mass, mean = tl.load(lse + places, live, other=0.0), tl.load(expected + places, live, other=0.0)
    centre = tl.load(centres + line, live, other=0.0)

    summed, total = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
    for index in steps(0, tl.load(counts + pair * tiles + tile) * PARTS):
        chunk = tl.load(chosen + (pair * tiles + tile) * pitch + index // PARTS)
        key, real = _keys_of(chunk, index % PARTS, span, CHUNK, BLOCK)
        block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
        values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        bias = _bias(tl.load(weights + line * pitch + chunk, live, other=0.0), centre, strength, own == chunk)
        pattern = tl.exp(_scores(asking, block, scale, bias, position, key, real) - log_mass[:, None])
        errors = pattern * (dot(above, tl.trans(values)) - mean[:, None])
        summed = dot(errors.to(block.dtype), block, summed)
        total = tl.where(index % PARTS == 0, 0.0, total) + tl.sum(errors, 1)
        tl.store(dbias + (pair * queries * GROUP + row) * pitch + chunk, total, live & (index % PARTS == PARTS - 1))
    store_rows(dq + row_offsets(dq_strides, pair, row, kv_heads, GROUP), summed * scale, live, DIM, WIDTH)


@triton.jit(do_not_specialize=(*SIZES, "blocks"))
def key_gradients(
    dk: tl.tensor, dv: tl.tensor, dk_strides: tl.tuple, blocks: int,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int, tiles: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the slab's part to the gradients of one block of keys and values. No atomics, so it is repeatable."""
    pair, index = split_id(blocks)
    chunk, span = index.to(tl.int32) // PARTS, span_of(spans, pair, kv_heads, keys)
    key, real = _keys_of(chunk, index.to(tl.int32) % PARTS, span, CHUNK, BLOCK)
    block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
    values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
    offsets = key_offsets(dk_strides, pair, key, kv_heads)
    key_sums, value_sums = load_rows(dk + offsets, real, DIM, WIDTH), load_rows(dv + offsets, real, DIM, WIDTH)

    earliest = tl.maximum(span[0] + chunk * CHUNK - (keys - queries), 0)
    for tile in steps(earliest * GROUP // ROWS, tiles):
        row = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        own, line = own_chunks(row // GROUP, span, queries, keys, CHUNK), pair * queries + row // GROUP
        weight = tl.load(weights + line * pitch + chunk, own >= 0, other=0.0)
        live = (weight != 0) | (own == chunk)
        if tl.max(live.to(tl.int32)) > 0:
            asking = load_rows(q + row_offsets(q_strides, pair, row, kv_heads, GROUP), live, DIM, WIDTH)
            above = load_rows(gradient + row_offsets(gradient_strides, pair, row, kv_heads, GROUP), live, DIM, WIDTH)
            places = row_offsets(lse_strides, pair, row, kv_heads, GROUP)
            log_mass, mean = tl.load(lse + places, live, other=0.0), tl.load(expected + places, live, other=0.0)
            bias = _bias(weight, tl.load(centres + line, live, other=0.0), strength, own == chunk)
            position = keys - queries + (row // GROUP).to(tl.int32)
            pattern = tl.exp(_scores(asking, block, scale, bias, position, key, real) - log_mass[:, None])
            errors = pattern * (dot(above, tl.trans(values)) - mean[:, None]) * scale
            value_sums = dot(tl.trans(pattern.to(above.dtype)), above, value_sums)
            key_sums = dot(tl.trans(errors.to(asking.dtype)), asking, key_sums)
    store_rows(dk + offsets, key_sums, real, DIM, WIDTH)
    store_rows(dv + offsets, value_sums, real, DIM, WIDTH)
