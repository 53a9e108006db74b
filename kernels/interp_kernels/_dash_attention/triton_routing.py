"""Triton kernels that route a slab of queries: scores, entmax, and the list of chunks for each tile.

A *pair* is a sequence and a KV head. Its *rows* are its (token, head) pairs, token by token, and a *tile* is a
run of rows. So any group size fills a tile, where one token per tile would pad small groups to 16 rows.
Tables have `pitch` entries per row. Program ids are widened to 64 bits, and every offset grows from one.
"""

import triton
import triton.language as tl

from interp_kernels._dash_attention import settings
from interp_kernels._triton import dot, steps

FLOOR = tl.constexpr(settings.FLOOR)
INF = tl.constexpr(float("inf"))
SIZES = ("queries", "keys", "tiles")
"""Change with every decode step, and must not cause recompilation."""


@triton.jit
def divided(number: tl.tensor, count: int) -> tl.tuple:
    """Quotient and remainder in 64 bits, computed in 32: a GPU divides 64-bit numbers in a slow subroutine."""
    number = number.to(tl.int32)
    return (number // count).to(tl.int64), (number % count).to(tl.int64)


@triton.jit
def split_id(count: int) -> tl.tuple:
    return divided(tl.program_id(0), count)


@triton.jit
def span_of(spans: tl.tensor, pair: tl.tensor, kv_heads: int, keys: int) -> tl.tuple:
    """Where the chunk grid begins, the first real token, and one past the last."""
    if spans is None:
        origin, start, end = 0, 0, keys
    else:
        sequence, _ = divided(pair, kv_heads)
        origin, start = tl.load(spans + 3 * sequence).to(tl.int32), tl.load(spans + 3 * sequence + 1).to(tl.int32)
        end = tl.minimum(tl.load(spans + 3 * sequence + 2).to(tl.int32), keys)
    return origin, start, end


@triton.jit
def own_chunks(token: tl.tensor, span: tl.tuple, queries: int, keys: int, CHUNK: tl.constexpr) -> tl.tensor:
    """-1 for padding, and for tokens past the slab."""
    position = keys - queries + token.to(tl.int32)
    return tl.where((position >= span[1]) & (position < span[2]), (position - span[0]) // CHUNK, -1)


@triton.jit
def row_offsets(strides: tl.tuple, pair: tl.tensor, row: tl.tensor, kv_heads: int, GROUP: tl.constexpr) -> tl.tensor:
    """Into `[batch, head, token, ...]`."""
    sequence, kv_head = divided(pair, kv_heads)
    return sequence * strides[0] + (kv_head * GROUP + row % GROUP) * strides[1] + row // GROUP * strides[2]


@triton.jit
def key_offsets(strides: tl.tuple, pair: tl.tensor, key: tl.tensor, kv_heads: int) -> tl.tensor:
    """Into `[batch, kv_head, key, ...]`."""
    sequence, kv_head = divided(pair, kv_heads)
    return sequence * strides[0] + kv_head * strides[1] + key.to(tl.int64) * strides[2]


@triton.jit
def load_rows(starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + column, wanted[:, None] & (column < DIM), other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, WIDTH)[None, :]
    tl.store(starts[:, None] + column, values, wanted[:, None] & (column < DIM))


@triton.jit(do_not_specialize=SIZES)
def score(
    table: tl.tensor, pitch: int, q: tl.tensor, q_strides: tl.tuple, summaries: tl.tensor, summary_strides: tl.tuple,
    factor: float, kv_heads: int, queries: int, keys: int, tiles: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """table[pair, row, chunk] = factor * q . summary"""
    pair, tile = split_id(tiles)
    row, chunk = tile * ROWS + tl.arange(0, ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_slab, complete = row < queries * GROUP, chunk < (keys - 1) // CHUNK
    asking = load_rows(q + row_offsets(q_strides, pair, row, kv_heads, GROUP), in_slab, DIM, WIDTH)
    summary = load_rows(summaries + key_offsets(summary_strides, pair, chunk, kv_heads), complete, DIM, WIDTH)
    entries = table + (pair * queries * GROUP + row[:, None]) * pitch + chunk[None, :]
    tl.store(entries, dot(asking, tl.trans(summary)) * factor, in_slab[:, None] & complete[None, :])


@triton.jit
def _candidates(lines: tl.tensor, first: tl.tensor, own: tl.tensor, block: int, BLOCK: tl.constexpr) -> tl.tensor:
    chunk = block + tl.arange(0, BLOCK)[None, :]
    return tl.load(lines[:, None] + chunk, (chunk >= first) & (chunk < own[:, None]), other=-INF)


@triton.jit
def _raised(excess: tl.tensor, power: float, SQUARE: tl.constexpr) -> tl.tensor:
    """Of positive numbers; 0 for the rest."""
    raised = excess * excess if SQUARE else tl.exp2(power * tl.log2(tl.maximum(excess, FLOOR)))
    return tl.where(excess > 0, raised, 0.0)


@triton.jit(do_not_specialize=SIZES)
def entmax(
    table: tl.tensor, pitch: int, spans: tl.tensor, power: float, kv_heads: int, queries: int, keys: int, tiles: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, SQUARE: tl.constexpr, NEWTON: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the table's scores into probabilities, by the method of entmax.py."""
    pair, tile = split_id(tiles)
    row, span = tile * ROWS + tl.arange(0, ROWS), span_of(spans, pair, kv_heads, keys)
    first, own = (span[1] - span[0]) // CHUNK, own_chunks(row // GROUP, span, queries, keys, CHUNK)
    lines, stop = table + (pair * queries * GROUP + row) * pitch, tl.max(own)

    # Rows are reduced after each loop: Triton 3.6 fails on a reduction inside one whose result is used twice.
    tops = tl.full([ROWS, BLOCK], -1e30, tl.float32)
    for block in steps(0, stop, BLOCK):
        x = _candidates(lines, first, own, block, BLOCK)
        tops = tl.maximum(tops, tl.where(x != x, INF, x))
    top = tl.max(tops, 1)
    invalid, top = top == INF, tl.where(top == INF, 0.0, top)  # from a NaN or infinite score

    lift, moving = tl.full([ROWS], 1.0, tl.float32), (own > first) & ~invalid
    low, high = tl.exp2(-tl.log2(tl.maximum(own - first, 1).to(tl.float32)) / power), lift
    rounds = 0
    while (rounds < (50 if NEWTON else 32)) & (tl.max(moving.to(tl.int32)) > 0):
        masses, slopes = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
        for block in steps(0, stop, BLOCK):
            excess = tl.maximum(_candidates(lines, first, own, block, BLOCK) - top[:, None] + lift[:, None], 0.0)
            p = _raised(excess, power, SQUARE)
            masses += p
            slopes += excess if SQUARE else p / tl.maximum(excess, FLOOR)
        mass, slope = tl.sum(masses, 1), tl.sum(slopes, 1)
        if NEWTON:
            step = (mass - (tl.sqrt(mass) if SQUARE else _raised(mass, 1 - 1 / power, False))) / tl.maximum(
                slope, FLOOR
            )
            lift = tl.where(moving, lift - step, lift)
            moving = moving & (step > 1e-6 * lift)
        else:
            low, high = tl.where(mass < 1, lift, low), tl.where(mass < 1, high, lift)
            lift = tl.sqrt(low) * tl.sqrt(high)
        rounds += 1
    if not NEWTON:
        lift = high

    for block in steps(0, pitch, BLOCK):
        chunk = block + tl.arange(0, BLOCK)[None, :]
        excess = tl.maximum(_candidates(lines, first, own, block, BLOCK) - top[:, None] + lift[:, None], 0.0)
        p = tl.where(excess > 0, tl.maximum(_raised(excess, power, SQUARE), FLOOR), 0.0)
        p = tl.where(invalid[:, None] & (chunk >= first) & (chunk < own[:, None]), float("nan"), p)
        tl.store(lines[:, None] + chunk, p, (row[:, None] < queries * GROUP) & (chunk < pitch))


@triton.jit(do_not_specialize=SIZES)
def select(
    table: tl.tensor, pitch: int, weights: tl.tensor, centres: tl.tensor, chosen: tl.tensor, counts: tl.tensor,
    spans: tl.tensor, kv_heads: int, queries: int, keys: int, tiles: int,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, CENTERED: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's weights and mean log-weight, and the chunks that any token of the tile attends to.

    A token whose rows lie in two tiles is written by both, with the same values.
    """
    pair, tile = split_id(tiles)
    token = tile * ROWS // GROUP + tl.arange(0, TOKENS)
    in_tile = (token < queries) & (token * GROUP < (tile + 1) * ROWS)
    own = tl.where(in_tile, own_chunks(token, span_of(spans, pair, kv_heads, keys), queries, keys, CHUNK), -1)
    line = pair * queries + token
    logs, routed, count = tl.zeros([TOKENS], tl.float32), tl.zeros([TOKENS], tl.int32), 0
    for block in steps(0, pitch, BLOCK):
        chunk = block + tl.arange(0, BLOCK)
        inside = in_tile[:, None] & (chunk[None, :] < pitch)
        weight = tl.zeros([TOKENS, BLOCK], tl.float32)
        for head in tl.range(0, GROUP):
            weight += tl.load(table + (line[:, None] * GROUP + head) * pitch + chunk[None, :], inside, other=0.0)
        weight = weight / GROUP
        tl.store(weights + line[:, None] * pitch + chunk[None, :], weight, inside)
        logs += tl.sum(tl.log(tl.where(weight != 0, weight, 1.0)), 1)
        routed += tl.sum((weight != 0).to(tl.int32), 1)
        wanted = tl.max(((weight != 0) | (chunk[None, :] == own[:, None])).to(tl.int32), 0)
        tl.store(chosen + (pair * tiles + tile) * pitch + count + tl.cumsum(wanted, 0) - 1, chunk, wanted > 0)
        count += tl.sum(wanted)
    tl.store(centres + line, logs / tl.maximum(routed, 1) if CENTERED else 0.0, in_tile)
    tl.store(counts + pair * tiles + tile, count)
