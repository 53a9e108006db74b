"""Triton kernels for DIAL. A program takes `ROWS` rows, and crosses them `BLOCK` columns at a time."""

import triton
import triton.language as tl

from interp_kernels._dial import reference
from interp_kernels._triton import dot, steps

EPSILON = tl.constexpr(reference.EPSILON)


@triton.jit
def _tile(tensor: tl.tensor, stride: int, row: tl.tensor, rows: int, column: tl.tensor, columns: int) -> tl.tensor:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(tensor + row[:, None] * stride + column[None, :], inside, other=0.0).to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Cannot overflow, and stays in [-1, 1] although a GPU's exp and division are approximate."""
    e = tl.exp(-2 * tl.abs(x))
    size = (1 - e) / (1 + e)
    size = tl.where(size > 1, 1.0, size)
    return tl.where(x < 0, -size, size)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To nearest. bfloat16 is rounded by hand, since the interpreter would truncate it."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        out = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        out = x.to(dtype)
    return out


@triton.jit
def _held_within(out: tl.tensor, h: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`held_within` of reference.py. The next number in size has the next bit pattern."""
    size: tl.constexpr = out.dtype.primitive_bitwidth
    word: tl.constexpr = tl.uint32 if size == 32 else tl.uint16
    bits, value = out.to(word, bitcast=True).to(tl.uint32), out.to(tl.float32)
    stepped = tl.where((value > h) == (value > 0), bits - 1, bits + 1)
    stepped = tl.where(value == 0, ((h < 0).to(tl.uint32) << (size - 1)) + 1, stepped)
    too_far = (tl.abs(value - h) >= tl.abs(limit)) & (value != h)
    return tl.where(too_far, stepped, bits).to(word).to(out.dtype, bitcast=True)


@triton.jit
def _project(
    hidden: tl.tensor, stride: int, directions: tl.tensor, row: tl.tensor, rows: int,
    DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """z = D^T phi(h), and the factor that phi applies to each row."""
    z, squares = tl.zeros([ROWS, NARROW], tl.float32), tl.zeros([ROWS], tl.float32)
    for block in tl.range(0, DIM, BLOCK):
        column = block + tl.arange(0, BLOCK)
        h = _tile(hidden, stride, row, rows, column, DIM)
        z = dot(h, _tile(directions, RANK, column, DIM, tl.arange(0, NARROW), RANK), z)
        squares += tl.sum(h * h, 1)
    inverse = tl.rsqrt(squares / DIM + EPSILON) if RMS else tl.full([ROWS], 1.0, tl.float32)
    return z * inverse[:, None], inverse


@triton.jit(do_not_specialize=("rows",))
def forward(
    out: tl.tensor, hidden: tl.tensor, stride: int, directions: tl.tensor, ceiling: tl.tensor, throttle: tl.tensor,
    rows: int, DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STRICT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    z, _ = _project(hidden, stride, directions, row, rows, DIM, RANK, NARROW, RMS, ROWS, BLOCK)
    t = tl.load(throttle + row, row < rows, other=0.0)
    for block in tl.range(0, DIM, BLOCK):
        column = block + tl.arange(0, BLOCK)
        h = _tile(hidden, stride, row, rows, column, DIM)
        y = _tanh(dot(z, tl.trans(_tile(directions, RANK, column, DIM, tl.arange(0, NARROW), RANK))))
        limit = t[:, None] * tl.load(ceiling + column, column < DIM, other=0.0)[None, :]
        result = _rounded(h + limit * y, out.dtype.element_ty)
        if STRICT:
            result = _held_within(result, h, limit)
        tl.store(out + row[:, None] * DIM + column[None, :], result, (row[:, None] < rows) & (column[None, :] < DIM))


@triton.jit(do_not_specialize=("rows",))
def row_gradients(
    dhidden: tl.tensor, dthrottle: tl.tensor, zs: tl.tensor, dzs: tl.tensor, gradient: tl.tensor,
    hidden: tl.tensor, stride: int, directions: tl.tensor, ceiling: tl.tensor, throttle: tl.tensor,
    rows: int, DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of hidden and throttle. Leaves z, and the gradient of D^T h, for `weight_gradients`."""
    row, narrow = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, NARROW)
    z, inverse = _project(hidden, stride, directions, row, rows, DIM, RANK, NARROW, RMS, ROWS, BLOCK)
    dz, along = tl.zeros([ROWS, NARROW], tl.float32), tl.zeros([ROWS], tl.float32)
    for block in tl.range(0, DIM, BLOCK):
        column = block + tl.arange(0, BLOCK)
        d = _tile(directions, RANK, column, DIM, narrow, RANK)
        y = _tanh(dot(z, tl.trans(d)))
        gated = (
            _tile(gradient, DIM, row, rows, column, DIM) * tl.load(ceiling + column, column < DIM, other=0.0)[None, :]
        )
        along += tl.sum(gated * y, 1)
        dz = dot(gated * (1 - y * y), d, dz)
    dz *= (tl.load(throttle + row, row < rows, other=0.0) * inverse)[:, None]
    tl.store(dthrottle + row, along, row < rows)
    tl.store(zs + row[:, None] * NARROW + narrow[None, :], z, row[:, None] < rows)
    tl.store(dzs + row[:, None] * NARROW + narrow[None, :], dz, row[:, None] < rows)

    radial = tl.sum(z * dz, 1) * inverse / DIM  # the part of phi's gradient along h, which the norm removes
    for block in tl.range(0, DIM, BLOCK):
        column = block + tl.arange(0, BLOCK)
        d = _tile(directions, RANK, column, DIM, narrow, RANK)
        dh = dot(dz, tl.trans(d)) + _tile(gradient, DIM, row, rows, column, DIM)
        if RMS:
            dh -= radial[:, None] * _tile(hidden, stride, row, rows, column, DIM)
        inside = (row[:, None] < rows) & (column[None, :] < DIM)
        tl.store(dhidden + row[:, None] * DIM + column[None, :], _rounded(dh, dhidden.dtype.element_ty), inside)


@triton.jit(do_not_specialize=("rows", "shares"))
def weight_gradients(
    ddirections: tl.tensor, dceiling: tl.tensor, shares: int, zs: tl.tensor, dzs: tl.tensor, gradient: tl.tensor,
    hidden: tl.tensor, stride: int, directions: tl.tensor, ceiling: tl.tensor, throttle: tl.tensor,
    rows: int, DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a block of D's rows and of the ceiling, summed over one share of the tokens."""
    column, narrow = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, NARROW)
    share = tl.program_id(1).to(tl.int64)
    d, a = _tile(directions, RANK, column, DIM, narrow, RANK), tl.load(ceiling + column, column < DIM, other=0.0)
    dd, da = tl.zeros([BLOCK, NARROW], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in steps(share * ROWS, rows, shares * ROWS):
        row = first + tl.arange(0, ROWS)
        z = _tile(zs, NARROW, row, rows, narrow, NARROW)
        y = _tanh(dot(z, tl.trans(d)))
        above = _tile(gradient, DIM, row, rows, column, DIM) * tl.load(throttle + row, row < rows, other=0.0)[:, None]
        da += tl.sum(above * y, 0)
        dd = dot(tl.trans(above * a[None, :] * (1 - y * y)), z, dd)
        dd = dot(
            tl.trans(_tile(hidden, stride, row, rows, column, DIM)), _tile(dzs, NARROW, row, rows, narrow, NARROW), dd
        )
    line = share * DIM + column
    tl.store(
        ddirections + line[:, None] * RANK + narrow[None, :], dd, (column[:, None] < DIM) & (narrow[None, :] < RANK)
    )
    tl.store(dceiling + line, da, column < DIM)
