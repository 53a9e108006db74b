"""How the Triton kernels find their tokens and rows in memory.

A *pair* is a sequence and a KV head. Its *rows* are its (token, head) pairs, token by token, and a *tile* is a run of
tokens. Tables have `pitch` entries for each token. Program ids are widened to 64 bits, and every offset grows from one.
"""

import triton
import triton.language as tl

from interp_kernels._triton import rounded

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-1e30)
"""Where a running maximum starts. From -inf, a row that has seen no key yet would give NaN."""
LOG2_E = tl.constexpr(1.4426950408889634)
SIZES = ("kv_heads", "queries", "keys", "tiles")
"""Change from call to call, and must not cause recompilation."""


@triton.jit
def divided(number: tl.tensor, count: int) -> tl.tuple:
    """Quotient and remainder in 64 bits, computed in 32: a GPU divides 64-bit numbers in a slow subroutine."""
    number = number.to(tl.int32)
    return (number // count).to(tl.int64), (number % count).to(tl.int64)


@triton.jit
def pair_and_tile(tiles: int) -> tl.tuple:
    """This program's. Later tiles have more work, and start first."""
    pair, tile = divided(tl.program_id(0), tiles)
    return pair, (tiles - 1 - tile).to(tl.int32)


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
    """-1 for padding, and for tokens past the last query."""
    position = keys - queries + token
    return tl.where((position >= span[1]) & (position < span[2]), (position - span[0]) // CHUNK, -1)


@triton.jit
def keys_of(chunk: tl.tensor, part: tl.tensor, span: tl.tuple, CHUNK: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The positions of one of a chunk's blocks of keys, and which of them are real and in the chunk."""
    within = part * BLOCK + tl.arange(0, BLOCK)
    key = span[0] + chunk * CHUNK + within
    return key, (within < CHUNK) & (key >= span[1]) & (key < span[2])


@triton.jit
def query_offsets(
    strides: tl.tuple, pair: tl.tensor, token: tl.tensor, head: tl.tensor, kv_heads: int, GROUP: tl.constexpr
) -> tl.tensor:
    """Into `[batch, head, token, ...]`. `head` counts within the pair's group."""
    sequence, kv_head = divided(pair, kv_heads)
    return sequence * strides[0] + (kv_head * GROUP + head) * strides[1] + token.to(tl.int64) * strides[2]


@triton.jit
def key_offsets(strides: tl.tuple, pair: tl.tensor, key: tl.tensor, kv_heads: int) -> tl.tensor:
    """Into `[batch, kv_head, key, ...]`."""
    sequence, kv_head = divided(pair, kv_heads)
    return sequence * strides[0] + kv_head * strides[1] + key.to(tl.int64) * strides[2]


@triton.jit
def load_rows(starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`[row, WIDTH]`, with zeros past `DIM` and in the rows that are not `wanted`. None wants them all."""
    column = tl.arange(0, WIDTH)[None, :]
    if wanted is not None:
        rows = tl.load(starts[:, None] + column, wanted[:, None] & (column < DIM), other=0.0)
    elif DIM < WIDTH:
        rows = tl.load(starts[:, None] + column, column < DIM, other=0.0)
    else:
        rows = tl.load(starts[:, None] + column)
    return rows


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Rounds float32 `values` to the dtype that they are stored in."""
    column = tl.arange(0, WIDTH)[None, :]
    tl.store(starts[:, None] + column, rounded(values, starts.dtype.element_ty), wanted[:, None] & (column < DIM))
