"""Triton kernels for attention's backward pass, in which every choice is gathered."""

import triton
import triton.language as tl

from interp_kernels._dash_attention.triton_attention import (
    RUN,
    list_and_block,
    listed_rows,
    partial_rows,
    prior,
    slots_of,
)
from interp_kernels._dash_attention.triton_layout import (
    INF,
    LOG2_E,
    SIZES,
    divided,
    key_offsets,
    keys_of,
    load_rows,
    own_chunks,
    query_offsets,
    span_of,
    store_rows,
)
from interp_kernels._triton import dot, rounded, steps


@triton.jit
def _listed_inputs(
    token: tl.tensor, head: tl.tensor, live: tl.tensor, pair: tl.tensor, chunk: int, span: tl.tuple,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, weights: tl.tensor, centres: tl.tensor, pitch: int, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For rows of a chunk's list: queries, their outputs' gradients, what turns a score into a log-weight, and
    `expected`, which is out . gradient."""
    asking = load_rows(q + query_offsets(q_strides, pair, token, head, kv_heads, GROUP), live, DIM, WIDTH)
    above = load_rows(gradient + query_offsets(gradient_strides, pair, token, head, kv_heads, GROUP), live, DIM, WIDTH)
    places, line = query_offsets(lse_strides, pair, token, head, kv_heads, GROUP), pair * queries + token
    routed = live & (own_chunks(token, span, queries, keys, CHUNK) != chunk)
    weight = tl.load(weights + line * pitch + chunk, routed, other=0.0)
    bias = tl.where(routed, prior(weight, tl.load(centres + line, routed, other=0.0), strength), 0.0)
    shift = tl.where(live, bias - tl.load(lse + places, live, other=0.0) * LOG2_E, -INF)
    return asking, above, shift, tl.load(expected + places, live, other=0.0)


@triton.jit
def _add_rows(starts: tl.tensor, sums: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """No other program adds to them. An atomic only spares the registers that reading them would take."""
    column = tl.arange(0, WIDTH)[None, :]
    tl.atomic_add(starts[:, None] + column, sums, wanted[:, None] & (column < DIM), sem="relaxed")


@triton.jit(do_not_specialize=(*SIZES[:3], "segments", "length", "blocks"))
def key_gradients(
    dk: tl.tensor, dv: tl.tensor, dk_strides: tl.tuple, blocks: int,
    lists: tl.tensor, list_lengths: tl.tensor, segments: int, length: int,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the slab's part to the gradients of one block of keys and values, from the rows that chose it."""
    pair, index = divided(tl.program_id(0), blocks)
    chunk, span = index.to(tl.int32) // PARTS, span_of(spans, pair, kv_heads, keys)
    key, real = keys_of(chunk, index.to(tl.int32) % PARTS, span, CHUNK, BLOCK)
    block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
    values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)

    key_sums, value_sums = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for segment in steps(pair * segments, (pair + 1) * segments):
        tokens = lists + (segment * pitch + chunk) * length
        rows = tl.load(list_lengths + segment * pitch + chunk) * GROUP
        for first in steps(0, rows, ROWS, num_stages=STAGES):
            row = first + tl.arange(0, ROWS)
            token, head = listed_rows(tokens, row, rows, GROUP)
            asking, above, shift, mean = _listed_inputs(
                token, head, row < rows, pair, chunk, span, gradient, gradient_strides, lse, expected, lse_strides,
                q, q_strides, weights, centres, pitch, strength, kv_heads, queries, keys, GROUP, CHUNK, DIM, WIDTH,
            )  # fmt: skip
            # Keys are the rows of these products, so that the sums over queries need no transposition.
            visible = real[:, None] & (key[:, None] <= keys - queries + token[None, :])
            pattern = tl.exp2(tl.where(visible, dot(block, tl.trans(asking)) * scale + shift[None, :], -INF))
            value_sums = dot(rounded(pattern, above.dtype), above, value_sums)
            errors = pattern * (dot(values, tl.trans(above)) - mean[None, :])
            key_sums = dot(rounded(errors, asking.dtype), asking, key_sums)
    _add_rows(dk + key_offsets(dk_strides, pair, key, kv_heads), key_sums * (scale / LOG2_E), real, DIM, WIDTH)
    _add_rows(dv + key_offsets(dk_strides, pair, key, kv_heads), value_sums, real, DIM, WIDTH)


@triton.jit(do_not_specialize=RUN)
def partial_gradients(
    partials: tl.tensor, partial_biases: tl.tensor, first_segment: int, first_slot: tl.int64, blocks: int,
    lists: tl.tensor, list_lengths: tl.tensor, segments: int, length: int, ranks: tl.tensor, ends: tl.tensor,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of one list gets, in its slot, one block's part of the gradients of its query and of the bias."""
    segment, chunk, part = list_and_block(first_segment, blocks, PARTS)
    rows = tl.load(list_lengths + segment * pitch + chunk) * GROUP
    if rows > 0:
        pair, _ = divided(segment, segments)
        span = span_of(spans, pair, kv_heads, keys)
        key, real = keys_of(chunk, part, span, CHUNK, BLOCK)
        block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
        values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        tokens = lists + (segment * pitch + chunk) * length
        ranks, ends = ranks + pair * queries * pitch, ends + pair * segments * length
        for first in steps(0, rows, ROWS, num_stages=STAGES):
            row = first + tl.arange(0, ROWS)
            token, head = listed_rows(tokens, row, rows, GROUP)
            asking, above, shift, mean = _listed_inputs(
                token, head, row < rows, pair, chunk, span, gradient, gradient_strides, lse, expected, lse_strides,
                q, q_strides, weights, centres, pitch, strength, kv_heads, queries, keys, GROUP, CHUNK, DIM, WIDTH,
            )  # fmt: skip
            visible = real[None, :] & (key[None, :] <= keys - queries + token[:, None])
            pattern = tl.exp2(tl.where(visible, dot(asking, tl.trans(block)) * scale + shift[:, None], -INF))
            errors = pattern * (dot(above, tl.trans(values)) - mean[:, None])
            place = partial_rows(token, head, row < rows, chunk, part, ranks, ends, pitch, first_slot, GROUP, PARTS)
            tl.store(partial_biases + place, tl.sum(errors, 1), row < rows)
            errors = rounded(errors * (scale / LOG2_E), block.dtype)
            store_rows(partials + place * DIM, dot(errors, block), row < rows, DIM, WIDTH)


@triton.jit(do_not_specialize=("first_token", "first_slot", "padded", "kv_heads", "queries", "keys"))
def query_gradients(
    dq: tl.tensor, dq_strides: tl.tuple, dbias: tl.tensor, ranks: tl.tensor, pitch: int, spans: tl.tensor,
    queries: int, keys: int, partials: tl.tensor, partial_biases: tl.tensor, counts: tl.tensor, ends: tl.tensor,
    first_token: int, first_slot: tl.int64, padded: int, kv_heads: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a token's slots into the gradients of some heads' queries and of its biases: `dbias[pair, token, chunk]`."""
    pair, token, slot, count = slots_of(counts, ends, first_token, first_slot, padded)
    if count > 0:
        head, column = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, WIDTH)[None, None, :]
        partials += slot * PARTS * GROUP * DIM
        summed = tl.zeros([SLOTS, HEADS, WIDTH], tl.float32)
        for first in steps(0, count * PARTS, SLOTS):
            index = first + tl.arange(0, SLOTS)[:, None, None]
            wanted = (index < count * PARTS) & (head[None, :, None] < GROUP) & (column < DIM)
            summed += tl.load(partials + (index * GROUP + head[None, :, None]) * DIM + column, wanted, other=0.0)
        rows = dq + query_offsets(dq_strides, pair, token, head, kv_heads, GROUP)
        store_rows(rows, tl.sum(summed, 0), head < GROUP, DIM, WIDTH)

        own = own_chunks(token.to(tl.int32), span_of(spans, pair, kv_heads, keys), queries, keys, CHUNK)
        line = (pair * queries + token) * pitch
        for block in steps(tl.program_id(1) * 256, own, tl.num_programs(1) * 256):
            chunk = block + tl.arange(0, 256)
            rank = tl.load(ranks + line + chunk, chunk < own, other=-1)
            total = tl.zeros([256], tl.float32)
            for row in steps(0, PARTS * GROUP):
                total += tl.load(partial_biases + (slot + count - 1 - rank) * PARTS * GROUP + row, rank >= 0, other=0.0)
            tl.store(dbias + line + chunk, total, chunk < own)
