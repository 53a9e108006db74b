"""Triton kernels for attention's backward pass, in which every choice is gathered. No atomics, so it is repeatable."""

import triton
import triton.language as tl

from interp_kernels._dash_attention.triton_attention import RUN, listed_rows, prior, slots_of
from interp_kernels._dash_attention.triton_layout import (
    INF,
    LOG2_E,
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


@triton.jit(do_not_specialize=(*RUN, "last_segment"))
def key_gradients(
    dk: tl.tensor, dv: tl.tensor, dk_strides: tl.tuple,
    gradient: tl.tensor, gradient_strides: tl.tuple, lse: tl.tensor, expected: tl.tensor, lse_strides: tl.tuple,
    last_segment: int, partials: tl.tensor, partial_biases: tl.tensor,
    first_segment: int, first_slot: tl.int64, blocks: int,
    lists: tl.tensor, list_lengths: tl.tensor, ranks: tl.tensor, ends: tl.tensor, segments: int, length: int,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr, BY_QUERY: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to the gradients of one block of keys and values, from the rows that chose it.

    Each row's gradients of its query and of the chunk's bias go to its slot. `expected` is out . gradient.
    """
    pair, index = divided(tl.program_id(0), blocks)
    pair += first_segment // segments
    chunk, part, span = index.to(tl.int32) // PARTS, index.to(tl.int32) % PARTS, span_of(spans, pair, kv_heads, keys)
    key, real = keys_of(chunk, part, span, CHUNK, BLOCK)
    block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
    values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
    line = pair * queries
    ranks, ends = ranks + line * pitch, ends + pair * segments * length

    key_sums, value_sums = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    if BY_QUERY:
        key_sums, value_sums = tl.trans(key_sums), tl.trans(value_sums)
    for segment in steps(tl.maximum(pair * segments, first_segment), tl.minimum((pair + 1) * segments, last_segment)):
        tokens, rows = (
            lists + (segment * pitch + chunk) * length,
            tl.load(list_lengths + segment * pitch + chunk) * GROUP,
        )
        for first in steps(0, rows, ROWS, num_stages=STAGES):
            row = first + tl.arange(0, ROWS)
            live = row < rows
            token, head, place = listed_rows(
                tokens, row, rows, chunk, part, ranks, ends, pitch, first_slot, GROUP, PARTS
            )
            asking = load_rows(q + query_offsets(q_strides, pair, token, head, kv_heads, GROUP), live, DIM, WIDTH)
            above = gradient + query_offsets(gradient_strides, pair, token, head, kv_heads, GROUP)
            above, places = (
                load_rows(above, live, DIM, WIDTH),
                query_offsets(lse_strides, pair, token, head, kv_heads, GROUP),
            )
            log_mass, mean = tl.load(lse + places, live, other=0.0), tl.load(expected + places, live, other=0.0)
            routed = live & (own_chunks(token, span, queries, keys, CHUNK) != chunk)
            weight = tl.load(weights + (line + token) * pitch + chunk, routed, other=0.0)
            bias = tl.where(routed, prior(weight, tl.load(centres + line + token, routed, other=0.0), strength), 0.0)

            if BY_QUERY:
                visible = real[None, :] & live[:, None] & (key[None, :] <= keys - queries + token[:, None])
                scores = dot(asking, tl.trans(block)) * scale + (bias - log_mass * LOG2_E)[:, None]
                pattern = tl.exp2(tl.where(visible, scores, -INF))
                value_sums = dot(tl.trans(above), rounded(pattern, above.dtype), value_sums)
                errors = pattern * (dot(above, tl.trans(values)) - mean[:, None])
                tl.store(partial_biases + place, tl.sum(errors, 1), live)
                errors = rounded(errors * (scale / LOG2_E), asking.dtype)
                key_sums = dot(tl.trans(asking), errors, key_sums)
                store_rows(partials + place * DIM, dot(errors, block), live, DIM, WIDTH)
            else:
                # Keys are the rows of these products, so that the sums over queries need no transposition.
                visible = real[:, None] & live[None, :] & (key[:, None] <= keys - queries + token[None, :])
                scores = dot(block, tl.trans(asking)) * scale + (bias - log_mass * LOG2_E)[None, :]
                pattern = tl.exp2(tl.where(visible, scores, -INF))
                errors = pattern * (dot(values, tl.trans(above)) - mean[None, :])
                value_sums = dot(rounded(pattern, above.dtype), above, value_sums)
                tl.store(partial_biases + place, tl.sum(errors, 0), live)
                errors = rounded(errors * (scale / LOG2_E), asking.dtype)
                key_sums = dot(errors, asking, key_sums)
                store_rows(partials + place * DIM, tl.trans(dot(tl.trans(block), errors)), live, DIM, WIDTH)

    if BY_QUERY:
        key_sums, value_sums = tl.trans(key_sums), tl.trans(value_sums)
    offsets = key_offsets(dk_strides, pair, key, kv_heads)
    key_sums += load_rows(dk + offsets, real, DIM, WIDTH)
    value_sums += load_rows(dv + offsets, real, DIM, WIDTH)
    tl.debug_barrier()  # every thread has read what is overwritten
    store_rows(dk + offsets, key_sums, real, DIM, WIDTH)
    store_rows(dv + offsets, value_sums, real, DIM, WIDTH)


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
