"""The two Triton kernels of a decode step on a `SummaryCache`. No argument of theirs depends on the length.

Each kernel spreads a pair's work over programs, and the last of them to arrive finishes it. Only the count of arrivals
is atomic, so the result does not depend on their order. `state` is `[pair, 4]`: the length, the number of chunks
chosen, and each kernel's arrivals. A step that cannot be right, as when the cache is full, chooses -1 and gives NaN.
"""

import triton
import triton.language as tl

from interp_kernels._dash_attention import triton_entmax as entmax
from interp_kernels._dash_attention.triton_attention import absorb, finished, merged, no_keys, prior
from interp_kernels._dash_attention.triton_layout import (
    INF,
    LOWEST,
    divided,
    keys_of,
    load_rows,
    own_chunks,
    span_of,
    store_rows,
)
from interp_kernels._triton import dot, rounded, steps

_SIZES = ("q_batch", "q_head", "kv_heads", "capacity", "programs")


@triton.jit
def _is_last(arrivals: tl.tensor, programs: int) -> tl.tensor:
    """Whether every other program has been here. All that they stored can then be read, past the first-level cache."""
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(arrivals, 0, is_last)
    return is_last


@triton.jit
def _summary(
    keys: tl.tensor, pooling: tl.tensor, chunk: int, span: tl.tuple,
    CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`summarise` of summaries.py, for one chunk. `pooling` is the summary query times the scale."""
    top, mass, mixed = tl.full([], LOWEST, tl.float32), tl.zeros([32], tl.float32), tl.zeros([32, WIDTH], tl.float32)
    for part in steps(0, (CHUNK + 31) // 32):
        key, real = keys_of(chunk, part, span, CHUNK, 32)
        block = load_rows(keys + key.to(tl.int64) * DIM, real, DIM, WIDTH).to(tl.float32)
        scores = tl.where(real, tl.sum(block * pooling[None, :], 1), -INF)
        raised = tl.maximum(top, tl.max(scores))
        weight, shrink = tl.exp2(scores - raised), tl.exp2(top - raised)
        top, mass, mixed = raised, mass * shrink + weight, mixed * shrink + weight[:, None] * block
    return tl.sum(mixed, 0) / tl.sum(mass)


@triton.jit
def _choose(
    chosen: tl.tensor, biases: tl.tensor, scores: tl.tensor, first: int, own: int,
    factor: float, power: float, strength: float,
    GROUP: tl.constexpr, CENTERED: tl.constexpr, SQUARE: tl.constexpr, NEWTON: tl.constexpr,
    PITCH: tl.constexpr, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Lists the chunks that a pair attends to, with their biases, and returns how many there are."""
    chunk, weight = tl.arange(0, PITCH), tl.zeros([PITCH], tl.float32)
    low = entmax.lowest_lift(tl.zeros([HEADS], tl.int32) + own - first, power)
    for start in steps(0, GROUP, HEADS):
        head = start + tl.arange(0, HEADS)[:, None]
        allowed = (head < GROUP) & (chunk[None, :] >= first) & (chunk[None, :] < own)
        x = tl.load(scores + head * PITCH + chunk[None, :], head < GROUP, other=0.0, cache_modifier=".cg")
        top, spoilt, moving = entmax.top_of(entmax.flagged(x, allowed))
        x = entmax.shifted(x, allowed, top, factor)
        p = entmax.probabilities(x, entmax.solve(x, moving, low, power, SQUARE, NEWTON), power, SQUARE)
        weight += tl.sum(tl.where(spoilt[:, None] & (chunk[None, :] >= first), float("nan"), p), 0)
    weight = tl.where(chunk < own, weight / GROUP, 0.0)
    wanted = ((weight != 0) | (chunk == own)).to(tl.int32)
    count, centre = tl.sum(wanted), 0.0
    if CENTERED:
        centre = tl.sum(tl.log2(tl.where(weight != 0, weight, 1.0))) / tl.maximum(count - 1, 1)
    place = tl.cumsum(wanted, 0) - 1
    tl.store(chosen + place, chunk, wanted > 0)
    tl.store(biases + place, tl.where(chunk == own, 0.0, prior(weight, centre, strength)), wanted > 0)
    return count


@triton.jit(
    do_not_specialize=(*_SIZES, "k_batch", "k_head", "v_batch", "v_head", "chunks"),
    do_not_specialize_on_alignment=("q", "k", "v"),
)
def route_step(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, k: tl.tensor, k_batch: tl.int64, k_head: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64,
    keys: tl.tensor, values: tl.tensor, state: tl.tensor, chosen: tl.tensor, biases: tl.tensor, spans: tl.tensor,
    kv_heads: int, capacity: int, programs: int, scale: float,
    summaries: tl.tensor, chunks: int, summary_query: tl.tensor, summarised_by: tl.tensor, scores: tl.tensor,
    factor: float, power: float, strength: float,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    PITCH: tl.constexpr, BLOCK: tl.constexpr,
    CENTERED: tl.constexpr, SQUARE: tl.constexpr, NEWTON: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A pair's first program appends the token, and summarises a chunk that it completes. The others score a block of
    summaries each. The last to arrive chooses the chunks, and advances the length."""
    pair, program = divided(tl.program_id(0), programs)
    sequence, kv_head = divided(pair, kv_heads)
    state, scores, summaries = state + 4 * pair, scores + pair * GROUP * PITCH, summaries + pair * chunks * DIM
    length = tl.load(state)
    span = span_of(spans, pair, kv_heads, length + 1)
    first, own = (
        (span[1] - span[0]) // CHUNK,
        tl.where(length < capacity, own_chunks(0, span, 1, length + 1, CHUNK), -1),
    )

    column = tl.arange(0, WIDTH)
    if program == 0:
        if length < capacity:
            keys, place = keys + pair * capacity * DIM, length.to(tl.int64) * DIM + column
            tl.store(
                keys + place, tl.load(k + sequence * k_batch + kv_head * k_head + column, column < DIM), column < DIM
            )
            value = tl.load(v + sequence * v_batch + kv_head * v_head + column, column < DIM)
            tl.store(values + pair * capacity * DIM + place, value, column < DIM)
            if (own >= 0) & ((length + 1 - span[0]) % CHUNK == 0):
                tl.debug_barrier()
                pooling = tl.load(summarised_by + kv_head * DIM + column, column < DIM, other=0.0).to(tl.float32)
                summary = rounded(_summary(keys, pooling * scale, own, span, CHUNK, DIM, WIDTH), keys.dtype.element_ty)
                tl.store(summaries + own.to(tl.int64) * DIM + column, summary, column < DIM)
    elif (program - 1) * BLOCK < own:
        head, chunk = tl.arange(0, ROWS), (program - 1) * BLOCK + tl.arange(0, BLOCK)
        block = load_rows(summaries + chunk * DIM, chunk < own, DIM, WIDTH)
        asking = load_rows(q + sequence * q_batch + (kv_head * GROUP + head) * q_head, head < GROUP, DIM, WIDTH)
        tl.store(scores + head[:, None] * PITCH + chunk[None, :], dot(asking, tl.trans(block)), head[:, None] < GROUP)

    if _is_last(state + 2, programs):
        count = _choose(
            chosen + pair * PITCH, biases + pair * PITCH, scores, first, own, factor, power, strength,
            GROUP, CENTERED, SQUARE, NEWTON, PITCH, HEADS,
        )  # fmt: skip
        # The host cannot see every change of the summary query, and sees none while a graph is replayed.
        given = tl.load(summary_query + kv_head * DIM + column, column < DIM, other=0.0)
        changed = tl.max(
            (given != tl.load(summarised_by + kv_head * DIM + column, column < DIM, other=0.0)).to(tl.int32)
        )
        tl.store(state, tl.minimum(length + 1, capacity + 1))
        tl.store(state + 1, tl.where((changed > 0) | (length >= capacity), -1, count))


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=("q",))
def attend_step(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, out: tl.tensor,
    keys: tl.tensor, values: tl.tensor, state: tl.tensor, chosen: tl.tensor, biases: tl.tensor, spans: tl.tensor,
    kv_heads: int, capacity: int, programs: int, scale: float, partials: tl.tensor, partial_lses: tl.tensor,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    PITCH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """A pair's programs share out its chosen chunks, and the last to arrive joins their results."""
    pair, program = divided(tl.program_id(0), programs)
    sequence, kv_head = divided(pair, kv_heads)
    state, keys, values = state + 4 * pair, keys + pair * capacity * DIM, values + pair * capacity * DIM
    length, blocks = tl.load(state), tl.load(state + 1) * PARTS
    span, head = span_of(spans, pair, kv_heads, tl.minimum(length, capacity)), tl.arange(0, ROWS)
    asking = load_rows(q + sequence * q_batch + (kv_head * GROUP + head) * q_head, head < GROUP, DIM, WIDTH)

    softmax = no_keys(ROWS, WIDTH)
    for index in steps(program.to(tl.int32), blocks, programs):
        entry = pair * PITCH + index // PARTS
        key, real = keys_of(tl.load(chosen + entry), index % PARTS, span, CHUNK, BLOCK)
        products = dot(asking, tl.trans(load_rows(keys + key.to(tl.int64) * DIM, real, DIM, WIDTH)))
        block = load_rows(values + key.to(tl.int64) * DIM, real, DIM, WIDTH)
        softmax = absorb(softmax, tl.where(real[None, :], products, -INF), scale, tl.load(biases + entry), block)
    mixed, log_mass = finished(softmax)
    partials, partial_lses = partials + pair * programs * GROUP * DIM, partial_lses + pair * programs * GROUP
    store_rows(partials + (program * GROUP + head) * DIM, mixed, head < GROUP, DIM, WIDTH)
    tl.store(partial_lses + program * GROUP + head, log_mass, head < GROUP)

    if _is_last(state + 3, programs):
        for start in steps(0, GROUP, HEADS):
            some = start + tl.arange(0, HEADS)
            count = tl.minimum(blocks, programs)
            joined, _ = finished(
                merged(no_keys(HEADS, WIDTH), partials, partial_lses, count, some, GROUP, DIM, WIDTH, SLOTS)
            )
            joined = tl.where(blocks < 0, float("nan"), joined)
            store_rows(out + (pair * GROUP + some) * DIM, joined, some < GROUP, DIM, WIDTH)
