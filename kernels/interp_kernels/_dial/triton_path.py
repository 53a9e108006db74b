"""Launches DIAL's Triton kernels."""

from torch import Tensor
from triton import cdiv

from interp_kernels import _triton
from interp_kernels._dial import triton_kernels

_ROWS = 16  # the fewest that tl.dot takes: 2048 tokens then make about one program for each processor of an H100


def forward(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> Tensor:
    out = hidden.new_empty(hidden.shape)
    inputs = (hidden, hidden.stride(0), directions, ceiling, throttle, len(hidden))
    grid = (cdiv(len(hidden), _ROWS),)
    _triton.launch(triton_kernels.forward, grid, out, *inputs, **_constants(directions), RMS=rms, STRICT=strict)
    return out


def backward(
    gradient: Tensor, hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool
) -> tuple[Tensor, ...]:
    constants, tiles = _constants(directions), cdiv(len(hidden), _ROWS)
    z, dz = (directions.new_empty(len(hidden), constants["NARROW"]) for _ in range(2))
    inputs = (z, dz, gradient, hidden, hidden.stride(0), directions, ceiling, throttle, len(hidden))
    dhidden, dthrottle = hidden.new_empty(hidden.shape), throttle.new_empty(throttle.shape)
    _triton.launch(triton_kernels.row_gradients, (tiles,), dhidden, dthrottle, *inputs, **constants, RMS=rms)

    blocks = cdiv(len(directions), constants["BLOCK"])
    shares = min(cdiv(2 * _triton.processors(hidden), blocks), tiles)
    ddirections, dceiling = directions.new_empty(shares, *directions.shape), ceiling.new_empty(shares, len(ceiling))
    _triton.launch(
        triton_kernels.weight_gradients, (blocks, shares), ddirections, dceiling, shares, *inputs, **constants
    )
    return dhidden, ddirections.sum(0), dceiling.sum(0), dthrottle


def _constants(directions: Tensor) -> dict[str, int]:
    """Wider blocks come to the register limit or spill. They were not chosen by timing."""
    dim, rank = directions.shape
    sizes = {"DIM": dim, "RANK": rank, "NARROW": _triton.block_for(rank), "ROWS": _ROWS, "BLOCK": 32}
    return {**sizes, "num_stages": 2, **_triton.ALL_REGISTERS}
