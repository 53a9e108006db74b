"""Triton kernels that attend to the routed chunks. triton_routing.py says which choices are shared and which gathered.

A chunk is read in `PARTS` blocks of `BLOCK` keys, and a gathered choice has a partial result for each. Scores are in
base 2, and only the log-sum-exp that leaves these kernels is natural.
"""

import triton
import triton.language as tl

from interp_kernels._dash_attention.triton_layout import (
    INF,
    LOG2_E,
    LOWEST,
    SIZES,
    divided,
    key_offsets,
    keys_of,
    load_rows,
    own_chunks,
    pair_and_tile,
    query_offsets,
    span_of,
    store_rows,
)
from interp_kernels._triton import dot, rounded, steps

RUN = (*SIZES[:3], "segments", "length", "first_segment", "first_slot", "blocks")
"""The sizes that the kernels over gathered choices take."""


@triton.jit
def prior(weight: tl.tensor, centre: tl.tensor, strength: float) -> tl.tensor:
    """The bias of a chunk's scores, or -inf where it was not chosen."""
    return tl.where(weight != 0, (tl.log2(tl.where(weight != 0, weight, 1.0)) - centre) * strength, -INF)


@triton.jit
def absorb(
    state: tl.tuple, products: tl.tensor, scale: float, bias: tl.tensor, values: tl.tensor
) -> tl.tuple:  # fmt: skip
    """One block of an online softmax, whose state is each row's top score, mass and weighted sum of values."""
    top, mass, mixed = state
    raised = tl.maximum(top, tl.max(products, 1) * scale + bias)
    pattern, shrink = tl.exp2(products * scale + (bias - raised)[:, None]), tl.exp2(top - raised)
    mass = mass * shrink + tl.sum(pattern, 1)
    return raised, mass, dot(rounded(pattern, values.dtype), values, mixed * shrink[:, None])


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The state of an online softmax at its start."""
    return tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def finished(state: tl.tuple) -> tl.tuple:
    """The output and the log-sum-exp. A row that saw no key gets zeros, and a weight of nothing beside any other."""
    top, mass, mixed = state
    mass = tl.where(mass == 0, 1.0, mass)
    return mixed * (1 / mass)[:, None], top + tl.log2(mass)


@triton.jit(do_not_specialize=SIZES)
def attend_shared(
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor, lse_strides: tl.tuple,
    shared: tl.tensor, shared_counts: tl.tensor, tiles: int,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A tile attends to its shared chunks, and then to those that it lies in, which alone need a causal mask."""
    pair, tile = pair_and_tile(tiles)
    row, span = tl.program_id(1) * ROWS + tl.arange(0, ROWS), span_of(spans, pair, kv_heads, keys)
    token, head = tile * TOKENS + row // GROUP, row % GROUP
    own = tl.where(row < TOKENS * GROUP, own_chunks(token, span, queries, keys, CHUNK), -1)
    live, latest = own >= 0, tl.max(own)
    asking = load_rows(q + query_offsets(q_strides, pair, token, head, kv_heads, GROUP), live, DIM, WIDTH)
    centre = tl.load(centres + pair * queries + token, live, other=0.0)
    weights += (pair * queries + token) * pitch
    shared += (pair * tiles + tile) * pitch

    state = no_keys(ROWS, WIDTH)
    for index in steps(0, tl.load(shared_counts + pair * tiles + tile) * PARTS, num_stages=STAGES):
        chunk = tl.load(shared + index // PARTS)
        key, real = keys_of(chunk, index % PARTS, span, CHUNK, BLOCK)
        bias = prior(tl.load(weights + chunk, live, other=0.0), centre, strength)
        if spans is None and CHUNK == PARTS * BLOCK:
            products = dot(
                asking, tl.trans(load_rows(k + key_offsets(k_strides, pair, key, kv_heads), None, DIM, WIDTH))
            )
            values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), None, DIM, WIDTH)
        else:
            block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
            products = tl.where(real[None, :], dot(asking, tl.trans(block)), -INF)
            values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        state = absorb(state, products, scale, bias, values)

    earliest = tl.maximum(tl.min(tl.where(live, own, latest)), 0)
    for index in steps(earliest * PARTS, (latest + 1) * PARTS, num_stages=1):
        chunk = index // PARTS
        key, real = keys_of(chunk, index % PARTS, span, CHUNK, BLOCK)
        bias = tl.where(own == chunk, 0.0, prior(tl.load(weights + chunk, chunk < own, other=0.0), centre, strength))
        block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
        values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        visible = real[None, :] & (key[None, :] <= keys - queries + token[:, None]) & (bias[:, None] != -INF)
        state = absorb(state, tl.where(visible, dot(asking, tl.trans(block)), -INF), scale, bias, values)

    mixed, log_mass = finished(state)
    in_slab = (row < TOKENS * GROUP) & (token < queries)
    rows = out + query_offsets(out_strides, pair, token, head, kv_heads, GROUP)
    store_rows(rows, tl.where(live[:, None], mixed, 0.0), in_slab, DIM, WIDTH)
    tl.store(lse + query_offsets(lse_strides, pair, token, head, kv_heads, GROUP), log_mass / LOG2_E, in_slab)


@triton.jit
def list_and_block(first_segment: int, blocks: int, PARTS: tl.constexpr) -> tl.tuple:
    """This program's segment, counted across the pairs, its chunk, and its block of that chunk."""
    segment, index = divided(tl.program_id(0), blocks)
    return segment + first_segment, index.to(tl.int32) // PARTS, index.to(tl.int32) % PARTS


@triton.jit
def listed_rows(tokens: tl.tensor, row: tl.tensor, rows: int, GROUP: tl.constexpr) -> tl.tuple:
    """The token and head of each of these rows of a chunk's list."""
    return tl.load(tokens + row // GROUP, row < rows, other=0), row % GROUP


@triton.jit
def partial_rows(
    token: tl.tensor, head: tl.tensor, live: tl.tensor, chunk: int, part: int,
    ranks: tl.tensor, ends: tl.tensor, pitch: int, first_slot: int, GROUP: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where these rows' partial results for a block of keys go. The tables are one pair's."""
    rank = tl.load(ranks + token.to(tl.int64) * pitch + chunk, live, other=0)
    slot = (tl.load(ends + token) - first_slot).to(tl.int32) - 1 - rank
    return ((slot * PARTS + part) * GROUP + head).to(tl.int64)


@triton.jit(do_not_specialize=RUN)
def attend_gathered(
    partials: tl.tensor, partial_lses: tl.tensor, first_segment: int, first_slot: tl.int64, blocks: int,
    lists: tl.tensor, list_lengths: tl.tensor, segments: int, length: int, ranks: tl.tensor, ends: tl.tensor,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    weights: tl.tensor, centres: tl.tensor, pitch: int, spans: tl.tensor, scale: float, strength: float,
    kv_heads: int, queries: int, keys: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The rows in one list attend to one block of its chunk, which lies before them all."""
    segment, chunk, part = list_and_block(first_segment, blocks, PARTS)
    rows = tl.load(list_lengths + segment * pitch + chunk) * GROUP
    if rows > 0:
        pair, _ = divided(segment, segments)
        key, real = keys_of(chunk, part, span_of(spans, pair, kv_heads, keys), CHUNK, BLOCK)
        block = load_rows(k + key_offsets(k_strides, pair, key, kv_heads), real, DIM, WIDTH)
        values = load_rows(v + key_offsets(v_strides, pair, key, kv_heads), real, DIM, WIDTH)
        tokens, line = lists + (segment * pitch + chunk) * length, pair * queries
        ranks, ends = ranks + line * pitch, ends + pair * segments * length
        for first in steps(0, rows, ROWS, num_stages=STAGES):
            row = first + tl.arange(0, ROWS)
            token, head = listed_rows(tokens, row, rows, GROUP)
            place = partial_rows(token, head, row < rows, chunk, part, ranks, ends, pitch, first_slot, GROUP, PARTS)
            asking = load_rows(q + query_offsets(q_strides, pair, token, head, kv_heads, GROUP), row < rows, DIM, WIDTH)
            weight = tl.load(weights + (line + token) * pitch + chunk, row < rows, other=0.0)
            bias = prior(weight, tl.load(centres + line + token, row < rows, other=0.0), strength)
            products = dot(asking, tl.trans(block))
            if spans is not None or CHUNK < PARTS * BLOCK:
                products = tl.where(real[None, :], products, -INF)
            top = tl.maximum(tl.max(products, 1) * scale, LOWEST)
            pattern = tl.exp2(products * scale - top[:, None])
            mixed, log_mass = finished((top, tl.sum(pattern, 1), dot(rounded(pattern, values.dtype), values)))
            store_rows(partials + place * DIM, mixed, row < rows, DIM, WIDTH)
            tl.store(partial_lses + place, log_mass + bias, row < rows)


@triton.jit
def merged(
    state: tl.tuple, partials: tl.tensor, lses: tl.tensor, count: int, head: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A softmax's state after `count` partial results, each of `GROUP` rows. They may be another program's."""
    top, mass, mixed = state
    column = tl.arange(0, WIDTH)[None, None, :]
    for first in steps(0, count, SLOTS):
        slot = first + tl.arange(0, SLOTS)[:, None]
        row, inside = slot * GROUP + head[None, :], (slot < count) & (head[None, :] < GROUP)
        logs = tl.load(lses + row, inside, other=-INF, cache_modifier=".cg")
        wanted = inside[:, :, None] & (column < DIM)
        values = tl.load(partials + row[:, :, None] * DIM + column, wanted, other=0.0, cache_modifier=".cg")
        raised = tl.maximum(top, tl.max(logs, 0))
        weight, shrink = tl.exp2(logs - raised[None, :]), tl.exp2(top - raised)
        top, mass = raised, mass * shrink + tl.sum(weight, 0)
        mixed = mixed * shrink[:, None] + tl.sum(weight[:, :, None] * values.to(tl.float32), 0)
    return top, mass, mixed


@triton.jit
def slots_of(counts: tl.tensor, ends: tl.tensor, first_token: int, first_slot: int, padded: int) -> tl.tuple:
    """This program's pair and token, the token's first slot among the partial results, and how many it has."""
    index = first_token + tl.program_id(0)
    pair, token = divided(index, padded)
    count = tl.load(counts + index)
    return pair, token, tl.load(ends + index) - count - first_slot, count


@triton.jit(do_not_specialize=("first_token", "first_slot", "padded", "kv_heads"))
def merge(
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor, lse_strides: tl.tuple,
    partials: tl.tensor, partial_lses: tl.tensor, counts: tl.tensor, ends: tl.tensor,
    first_token: int, first_slot: tl.int64, padded: int, kv_heads: int,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Joins a token's partial results to what `attend_shared` left."""
    pair, token, slot, count = slots_of(counts, ends, first_token, first_slot, padded)
    if count > 0:
        head, row = tl.program_id(1) * HEADS + tl.arange(0, HEADS), slot * PARTS * GROUP
        rows = out + query_offsets(out_strides, pair, token, head, kv_heads, GROUP)
        logs = lse + query_offsets(lse_strides, pair, token, head, kv_heads, GROUP)
        top = tl.load(logs, head < GROUP, other=0.0) * LOG2_E
        state = top, tl.full([HEADS], 1.0, tl.float32), load_rows(rows, head < GROUP, DIM, WIDTH).to(tl.float32)
        state = merged(state, partials + row * DIM, partial_lses + row, count * PARTS, head, GROUP, DIM, WIDTH, SLOTS)
        mixed, log_mass = finished(state)
        tl.debug_barrier()  # every thread has read what is overwritten
        store_rows(rows, mixed, head < GROUP, DIM, WIDTH)
        tl.store(logs, log_mass / LOG2_E, head < GROUP)
