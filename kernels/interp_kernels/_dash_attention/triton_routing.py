"""Triton kernels that route a slab of queries, and divide the choices between the two attention kernels.

A chunk that most of a tile's tokens chose is *shared*: the whole tile reads it. Any other choice is *gathered*: the
chunk is read once for a list of the tokens that chose it, within one *segment* of the slab. Each gathered choice has a
*slot* for its result, and a token's slots are consecutive. triton_layout.py has the other terms.
"""

import triton
import triton.language as tl

from interp_kernels._dash_attention import triton_entmax as entmax
from interp_kernels._dash_attention.triton_layout import (
    INF,
    SIZES,
    divided,
    key_offsets,
    load_rows,
    own_chunks,
    pair_and_tile,
    query_offsets,
    span_of,
)
from interp_kernels._triton import dot, steps


@triton.jit
def _scores(
    asking: tl.tensor, summaries: tl.tensor, stride: int, chunk: tl.tensor, first: int, own: tl.tensor, stop: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """q . summary for a block of chunks, and which of them each row may choose."""
    summary = load_rows(summaries + chunk.to(tl.int64) * stride, (chunk >= first) & (chunk < stop), DIM, WIDTH)
    return dot(asking, tl.trans(summary)), (chunk[None, :] >= first) & (chunk[None, :] < own[:, None])


@triton.jit(do_not_specialize=(*SIZES, "keeps_heads"))
def route(
    weights: tl.tensor, weight_strides: tl.tuple, by_head: tl.tensor, keeps_heads: int,
    q: tl.tensor, q_strides: tl.tuple, summaries: tl.tensor, summary_strides: tl.tuple, spans: tl.tensor,
    factor: float, power: float, kv_heads: int, queries: int, keys: int, tiles: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    SQUARE: tl.constexpr, NEWTON: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `weights[pair, token, chunk]` for the chunks before each token's own.

    Each round of the solver computes the scores again, which costs less than reading them from memory. The backward
    pass also asks for the probabilities, as `by_head[pair, token, head, chunk]`. That is no constant, so that both
    passes run one build and choose the same chunks.
    """
    pair, tile = pair_and_tile(tiles)
    row, span = tl.arange(0, TOKENS * HEADS), span_of(spans, pair, kv_heads, keys)
    token, head = tile * TOKENS + row // HEADS, row % HEADS
    first, own = (span[1] - span[0]) // CHUNK, tl.where(head < GROUP, own_chunks(token, span, queries, keys, CHUNK), -1)
    asking = load_rows(q + query_offsets(q_strides, pair, token, head, kv_heads, GROUP), own >= 0, DIM, WIDTH)
    stop, lane, stride = tl.max(own), tl.arange(0, BLOCK), summary_strides[2]
    summaries += key_offsets(summary_strides, pair, stop * 0, kv_heads)

    # Rows are reduced after each loop: Triton 3.6 fails on a reduction inside one whose result is used twice.
    tops = tl.full([TOKENS * HEADS, BLOCK], -INF, tl.float32)
    for block in steps(0, stop, BLOCK):
        scores, allowed = _scores(asking, summaries, stride, block + lane, first, own, stop, DIM, WIDTH)
        tops = tl.maximum(tops, entmax.flagged(scores, allowed))
    top, spoilt, moving = entmax.top_of(tops)

    low, lift = entmax.lowest_lift(own - first, power), tl.full([TOKENS * HEADS], 1.0, tl.float32)
    if NEWTON:  # `tops` holds some of a row's highest scores, whose root lies just above the whole row's
        lift = entmax.solve(entmax.shifted(tops, tops > -INF, top, factor), moving, low, power, SQUARE, NEWTON)
    high, rounds = lift, 0
    while entmax.unsettled(moving, rounds, NEWTON):
        masses, slopes = tl.zeros_like(tops), tl.zeros_like(tops)
        for block in steps(0, stop, BLOCK):
            scores, allowed = _scores(asking, summaries, stride, block + lane, first, own, stop, DIM, WIDTH)
            mass, slope = entmax.terms(entmax.shifted(scores, allowed, top, factor), lift, power, SQUARE)
            masses, slopes = masses + mass, slopes + slope
        lift, low, high, moving = entmax.improved(
            lift, low, high, moving, tl.sum(masses, 1), tl.sum(slopes, 1), power, SQUARE, NEWTON
        )
        rounds += 1

    line, tokens = pair * weight_strides[0], tile * TOKENS + tl.arange(0, TOKENS)
    by_head += (line + token.to(tl.int64) * weight_strides[1]) * GROUP + head * weight_strides[1]
    weights += line + tokens.to(tl.int64) * weight_strides[1]
    for block in steps(0, stop, BLOCK):
        chunk = block + lane
        scores, allowed = _scores(asking, summaries, stride, chunk, first, own, stop, DIM, WIDTH)
        p = entmax.probabilities(entmax.shifted(scores, allowed, top, factor), high, power, SQUARE)
        p = tl.where(spoilt[:, None] & allowed, float("nan"), p)
        if keeps_heads:
            tl.store(by_head[:, None] + chunk[None, :], p, allowed)
        mean = tl.sum(tl.reshape(p, [TOKENS, HEADS, BLOCK]), 1) / GROUP
        tl.store(weights[:, None] + chunk[None, :], mean, (tokens[:, None] < queries) & (chunk < weight_strides[1]))


@triton.jit(do_not_specialize=(*SIZES, "least", "padded"))
def divide(
    shared: tl.tensor, shared_counts: tl.tensor, ranks: tl.tensor, counts: tl.tensor, centres: tl.tensor,
    weights: tl.tensor, pitch: int, spans: tl.tensor, least: int, padded: int,
    kv_heads: int, queries: int, keys: int, tiles: int,
    CHUNK: tl.constexpr, CENTERED: tl.constexpr, SHARES: tl.constexpr,
    TOKENS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Lists a tile's `shared` chunks, and `ranks` each token's gathered choices, with -1 for the other chunks.

    A chunk is shared if at `least` so many tokens chose it. The chunks that the tile lies in are always read by the
    whole tile, and are in no list. Without `SHARES` every choice is gathered, those included.
    `centres` gets each token's mean log-weight, and `counts`, which has `padded` tokens to a pair, its slots.
    """
    pair, tile = pair_and_tile(tiles)
    lane = tl.arange(0, LANES)
    token = tile * TOKENS + lane
    own = tl.where(lane < TOKENS, own_chunks(token, span_of(spans, pair, kv_heads, keys), queries, keys, CHUNK), -1)
    line, latest = (pair * queries + token) * pitch, tl.max(own)
    earliest = tl.min(tl.where(own >= 0, own, latest))
    logs, routed = tl.zeros([LANES, BLOCK], tl.float32), tl.zeros([LANES, BLOCK], tl.int32)
    slots, listed = tl.zeros([LANES], tl.int32), 0
    for block in steps(0, latest + 1, BLOCK):
        chunk = block + tl.arange(0, BLOCK)
        inside = (own[:, None] >= 0) & (chunk[None, :] < pitch)
        weight = tl.load(weights + line[:, None] + chunk[None, :], inside, other=0.0)
        chosen = (weight != 0) & (chunk[None, :] < own[:, None])
        if CENTERED:
            logs, routed = logs + tl.log2(tl.where(chosen, weight, 1.0)), routed + chosen.to(tl.int32)
        if SHARES:
            is_shared = ((tl.sum(chosen.to(tl.int32), 0) >= least) & (chunk < earliest)).to(tl.int32)
            place = (pair * tiles + tile) * pitch + listed + tl.cumsum(is_shared, 0) - 1
            tl.store(shared + place, chunk, is_shared > 0)
            listed += tl.sum(is_shared)
            gathered = chosen & (is_shared[None, :] == 0) & (chunk[None, :] < earliest)
        else:
            gathered = chosen | (chunk[None, :] == own[:, None])
        rank = slots[:, None] + tl.cumsum(gathered.to(tl.int32), 1) - 1
        tl.store(ranks + line[:, None] + chunk[None, :], tl.where(gathered, rank, -1), inside)
        slots += tl.sum(gathered.to(tl.int32), 1)
    tl.store(centres + pair * queries + token, tl.sum(logs, 1) / tl.maximum(tl.sum(routed, 1), 1), own >= 0)
    tl.store(counts + pair * padded + token, slots, own >= 0)
    tl.store(shared_counts + pair * tiles + tile, listed)


@triton.jit(do_not_specialize=(*SIZES[:3], "segments", "length"))
def list_tokens(
    lists: tl.tensor, list_lengths: tl.tensor, ranks: tl.tensor, pitch: int, spans: tl.tensor,
    segments: int, length: int, kv_heads: int, queries: int, keys: int,
    CHUNK: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`lists[pair, segment, chunk]` gets the tokens that are gathered for the chunk. A segment has `length` tokens."""
    pair, segment = divided(tl.program_id(0), segments)
    chunk, span = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), span_of(spans, pair, kv_heads, keys)
    start, entry = segment.to(tl.int32) * length, (pair * segments + segment) * pitch + chunk
    listed = tl.zeros([BLOCK], tl.int32)
    earliest = span[0] + tl.program_id(1) * BLOCK * CHUNK - (keys - queries)
    for first in steps(tl.maximum(start, earliest), tl.minimum(start + length, queries), LANES):
        token = first + tl.arange(0, LANES)
        own = tl.where(token < start + length, own_chunks(token, span, queries, keys, CHUNK), -1)
        inside = (own[:, None] >= 0) & (chunk[None, :] < pitch)
        rank = tl.load(ranks + (pair * queries + token[:, None]) * pitch + chunk[None, :], inside, other=-1)
        gathered = ((rank >= 0) & (chunk[None, :] <= own[:, None])).to(tl.int32)
        place = entry[None, :] * length + listed[None, :] + tl.cumsum(gathered, 0) - 1
        tl.store(lists + place, token[:, None], gathered > 0)
        listed += tl.sum(gathered, 0)
    tl.store(list_lengths + entry, listed, chunk < pitch)
