"""Triton kernels for DIAL. A program takes `ROWS` rows and a *share* of `SPAN` columns, `BLOCK` columns at a time.

A projection onto the directions is left as one partial sum for each share, which the next kernel adds up.
"""

import triton
import triton.language as tl

from interp_kernels._dial import reference
from interp_kernels._triton import INTERPRETED, rounded, steps

EPSILON = tl.constexpr(reference.EPSILON)
_TENSOR_CORES = tl.constexpr(not INTERPRETED)


@triton.jit
def _raw_tile(tensor: tl.tensor, stride: int, row: tl.tensor, rows: int, column: tl.tensor, columns: int) -> tl.tensor:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(tensor + row[:, None] * stride + column[None, :], inside, other=0.0)


@triton.jit
def _tile(tensor: tl.tensor, stride: int, row: tl.tensor, rows: int, column: tl.tensor, columns: int) -> tl.tensor:
    return _raw_tile(tensor, stride, row, rows, column, columns).to(tl.float32)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """`a @ b + sums` for a float32 `b`, on tensor cores and to about float32's precision, in three passes."""
    if not _TENSOR_CORES:
        sums = tl.dot(a.to(tl.float32), b, sums, input_precision="ieee")
    elif a.dtype == tl.bfloat16:  # `a` is exact as it is, and three bfloat16s hold all of a float32
        high = b.to(tl.bfloat16)
        rest = b - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(a, high, tl.dot(a, middle, tl.dot(a, low, sums)))
    else:
        sums = tl.dot(a.to(tl.float32), b, sums, input_precision="tf32x3")
    return sums


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Cannot overflow, and stays in [-1, 1] although a GPU's exp and division are approximate."""
    e = tl.exp(-2 * tl.abs(x))
    size = (1 - e) / (1 + e)
    size = tl.where(size > 1, 1.0, size)
    return tl.where(x < 0, -size, size)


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
def _place(ROWS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """This program's rows and share. Programs that share rows run together, and find them in the cache."""
    shares: tl.constexpr = (DIM + SPAN - 1) // SPAN
    return (tl.program_id(0) // shares).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % shares


@triton.jit
def _store_share(
    vectors: tl.tensor, numbers: tl.tensor, vector: tl.tensor, number: tl.tensor, row: tl.tensor, rows: int,
    share: tl.tensor, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    line = share.to(tl.int64) * rows + row
    tl.store(vectors + line[:, None] * NARROW + tl.arange(0, NARROW)[None, :], vector, row[:, None] < rows)
    tl.store(numbers + line, number, row < rows)


@triton.jit
def _sum_shares(
    vectors: tl.tensor, numbers: tl.tensor, row: tl.tensor, rows: int,
    NARROW: tl.constexpr, ROWS: tl.constexpr, SHARES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    vector, number, line = tl.zeros([ROWS, NARROW], tl.float32), tl.zeros([ROWS], tl.float32), row
    for _ in tl.static_range(SHARES):
        vector += tl.load(
            vectors + line[:, None] * NARROW + tl.arange(0, NARROW)[None, :], row[:, None] < rows, other=0.0
        )
        number += tl.load(numbers + line, row < rows, other=0.0)
        line += rows
    return vector, number


@triton.jit
def _projection(
    projections: tl.tensor, squares: tl.tensor, row: tl.tensor, rows: int,
    DIM: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr, ROWS: tl.constexpr, SHARES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """z = D^T phi(h) from the shares that `project` left, and the factor that phi applies to each row."""
    z, square = _sum_shares(projections, squares, row, rows, NARROW, ROWS, SHARES)
    inverse = tl.rsqrt(square / DIM + EPSILON) if RMS else tl.full([ROWS], 1.0, tl.float32)
    return z * inverse[:, None], inverse


@triton.jit(do_not_specialize=("rows",))
def project(
    projections: tl.tensor, squares: tl.tensor, hidden: tl.tensor, stride: int, directions: tl.tensor, rows: int,
    DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """One share of D^T h, and of the sum of squares."""
    row, share = _place(ROWS, DIM, SPAN)
    z, square = tl.zeros([ROWS, NARROW], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for block in tl.range(0, SPAN, BLOCK):
        column = share * SPAN + block + tl.arange(0, BLOCK)
        h = _raw_tile(hidden, stride, row, rows, column, DIM)
        z += _product(h, _tile(directions, RANK, column, DIM, tl.arange(0, NARROW), RANK))  # tensor cores truncate sums
        square += h.to(tl.float32) * h.to(tl.float32)
    _store_share(projections, squares, z, tl.sum(square, 1), row, rows, share, NARROW)


@triton.jit(do_not_specialize=("rows",))
def steer(
    out: tl.tensor, projections: tl.tensor, squares: tl.tensor,
    hidden: tl.tensor, stride: int, directions: tl.tensor, ceiling: tl.tensor, throttle: tl.tensor, rows: int,
    DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr, SHARES: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, STRICT: tl.constexpr,
) -> None:  # fmt: skip
    row, share = _place(ROWS, DIM, SPAN)
    z, _ = _projection(projections, squares, row, rows, DIM, NARROW, RMS, ROWS, SHARES)
    t = tl.load(throttle + row, row < rows, other=0.0)
    for block in tl.range(0, SPAN, BLOCK, num_stages=3):
        column = share * SPAN + block + tl.arange(0, BLOCK)
        h = _tile(hidden, stride, row, rows, column, DIM)
        y = _tanh(_product(z, tl.trans(_tile(directions, RANK, column, DIM, tl.arange(0, NARROW), RANK))))
        limit = t[:, None] * tl.load(ceiling + column, column < DIM, other=0.0)[None, :]
        result = rounded(h + limit * y, out.dtype.element_ty)
        if STRICT:
            result = _held_within(result, h, limit)
        tl.store(out + row[:, None] * DIM + column[None, :], result, (row[:, None] < rows) & (column[None, :] < DIM))


@triton.jit(do_not_specialize=("rows",))
def project_gradient(
    dprojections: tl.tensor, alongs: tl.tensor, projections: tl.tensor, squares: tl.tensor, gradient: tl.tensor,
    directions: tl.tensor, ceiling: tl.tensor, rows: int,
    DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr, SHARES: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """One share of the gradients of z, but for the throttle, and of the throttle."""
    row, share = _place(ROWS, DIM, SPAN)
    z, _ = _projection(projections, squares, row, rows, DIM, NARROW, RMS, ROWS, SHARES)
    dz, along = tl.zeros([ROWS, NARROW], tl.float32), tl.zeros([ROWS], tl.float32)
    for block in tl.range(0, SPAN, BLOCK):
        column = share * SPAN + block + tl.arange(0, BLOCK)
        d = _tile(directions, RANK, column, DIM, tl.arange(0, NARROW), RANK)
        y, ceilings = _tanh(_product(z, tl.trans(d))), tl.load(ceiling + column, column < DIM, other=0.0)
        gated = _tile(gradient, DIM, row, rows, column, DIM) * ceilings[None, :]
        along += tl.sum(gated * y, 1)
        dz += _product(gated * (1 - y * y), d)
    _store_share(dprojections, alongs, dz, along, row, rows, share, NARROW)


@triton.jit(do_not_specialize=("rows",))
def row_gradients(
    dhidden: tl.tensor, dthrottle: tl.tensor, dprojections: tl.tensor, alongs: tl.tensor,
    projections: tl.tensor, squares: tl.tensor, zs: tl.tensor, dzs: tl.tensor, gradient: tl.tensor,
    hidden: tl.tensor, stride: int, directions: tl.tensor, ceiling: tl.tensor, throttle: tl.tensor, rows: int,
    DIM: tl.constexpr, RANK: tl.constexpr, NARROW: tl.constexpr, RMS: tl.constexpr, SHARES: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of hidden and throttle. Leaves z, and the gradient of D^T h, for `weight_gradients`."""
    row, share = _place(ROWS, DIM, SPAN)
    z, inverse = _projection(projections, squares, row, rows, DIM, NARROW, RMS, ROWS, SHARES)
    dz, along = _sum_shares(dprojections, alongs, row, rows, NARROW, ROWS, SHARES)
    dz *= (tl.load(throttle + row, row < rows, other=0.0) * inverse)[:, None]
    narrow, is_first = tl.arange(0, NARROW), row < tl.where(share == 0, rows, 0)
    tl.store(dthrottle + row, along, is_first)
    tl.store(zs + row[:, None] * NARROW + narrow[None, :], z, is_first[:, None])
    tl.store(dzs + row[:, None] * NARROW + narrow[None, :], dz, is_first[:, None])

    radial = tl.sum(z * dz, 1) * inverse / DIM  # the part of phi's gradient along h, which the norm removes
    for block in tl.range(0, SPAN, BLOCK):
        column = share * SPAN + block + tl.arange(0, BLOCK)
        d = _tile(directions, RANK, column, DIM, narrow, RANK)
        dh = _product(dz, tl.trans(d)) + _tile(gradient, DIM, row, rows, column, DIM)
        if RMS:
            dh -= radial[:, None] * _tile(hidden, stride, row, rows, column, DIM)
        inside = (row[:, None] < rows) & (column[None, :] < DIM)
        tl.store(dhidden + row[:, None] * DIM + column[None, :], rounded(dh, dhidden.dtype.element_ty), inside)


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
        y = _tanh(_product(z, tl.trans(d)))
        above = _tile(gradient, DIM, row, rows, column, DIM) * tl.load(throttle + row, row < rows, other=0.0)[:, None]
        da += tl.sum(above * y, 0)
        dd += _product(tl.trans(above * a[None, :] * (1 - y * y)), z)
        h = _raw_tile(hidden, stride, row, rows, column, DIM)
        dd += _product(tl.trans(h), _tile(dzs, NARROW, row, rows, narrow, NARROW))
    line = share * DIM + column
    tl.store(
        ddirections + line[:, None] * RANK + narrow[None, :], dd, (column[:, None] < DIM) & (narrow[None, :] < RANK)
    )
    tl.store(dceiling + line, da, column < DIM)
