"""Launches DIAL's Triton kernels. `make gpu-sweep` times other tile sizes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_kernels import _triton
from interp_kernels._dial import triton_kernels
from interp_kernels._triton import Tile, block_for, cdiv, power_of_two


class DialTiles(NamedTuple):
    """Rows are tokens, and a block is of columns."""

    project: Tile
    steer: Tile
    gradients: Tile
    programs: int = 4
    """For each of the GPU's processors. Columns are shared out until there are as many."""


NARROW = DialTiles(project=Tile(64, 64, 4, 3), steer=Tile(64, 64, 4, 3), gradients=Tile(32, 32, 4, 2))
"""For ranks up to 16."""
WIDE = DialTiles(project=Tile(32, 32, 4, 2), steer=Tile(32, 32, 8, 2), gradients=Tile(16, 32, 8, 2))
"""Both are from the compiler's reports."""
_LEAST_SPAN = 256  # columns; each program adds up every share of its rows' projection
_MOST_SHARES = 16


def forward(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> Tensor:
    out, projected = hidden.new_empty(hidden.shape), _project(hidden, directions)
    programs, constants = _split(hidden, directions, _tiles(directions).steer)
    inputs = (hidden, hidden.stride(0), directions, ceiling, throttle, hidden.shape[0])
    options = {"RMS": rms, "SHARES": projected[1].shape[0], "STRICT": strict}
    _triton.launch(triton_kernels.steer, (programs,), out, *projected, *inputs, **constants, **options)
    return out


def backward(
    gradient: Tensor, hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool
) -> tuple[Tensor, ...]:
    tile, rows = _tiles(directions).gradients, hidden.shape[0]
    projected, (programs, constants) = _project(hidden, directions, tile), _split(hidden, directions, tile)
    dprojected = tuple(part.new_empty(part.shape) for part in projected)
    options = constants | {"RMS": rms, "SHARES": projected[1].shape[0]}
    _triton.launch(
        triton_kernels.project_gradient,
        (programs,),
        *dprojected,
        *projected,
        gradient,
        directions,
        ceiling,
        rows,
        **options,
    )

    z, dz = (directions.new_empty(rows, constants["NARROW"]) for _ in range(2))
    inputs = (z, dz, gradient, hidden, hidden.stride(0), directions, ceiling, throttle, rows)
    dhidden, dthrottle = hidden.new_empty(hidden.shape), throttle.new_empty(throttle.shape)
    _triton.launch(
        triton_kernels.row_gradients, (programs,), dhidden, dthrottle, *dprojected, *projected, *inputs, **options
    )

    del constants["SPAN"]
    blocks = cdiv(len(directions), tile.block)
    shares = min(cdiv(_programs(hidden, directions), blocks), cdiv(rows, tile.rows))
    ddirections, dceiling = directions.new_empty(shares, *directions.shape), ceiling.new_empty(shares, len(ceiling))
    _triton.launch(
        triton_kernels.weight_gradients, (blocks, shares), ddirections, dceiling, shares, *inputs, **constants
    )
    return dhidden, ddirections.sum(0), dceiling.sum(0), dthrottle


def _project(hidden: Tensor, directions: Tensor, tile: Tile | None = None) -> tuple[Tensor, Tensor]:
    """Each share's part of `[row, rank]` projections, and of each row's sum of squares."""
    tile = (
        tile or (_tiles(directions) if hidden.dtype == torch.bfloat16 else WIDE).project
    )  # others take more registers
    (rows, dim), (programs, constants) = hidden.shape, _split(hidden, directions, tile)
    shares = cdiv(dim, constants["SPAN"])
    projected = directions.new_empty(shares, rows, constants["NARROW"]), directions.new_empty(shares, rows)
    _triton.launch(
        triton_kernels.project, (programs,), *projected, hidden, hidden.stride(0), directions, rows, **constants
    )
    return projected


def _split(hidden: Tensor, directions: Tensor, tile: Tile) -> tuple[int, dict[str, Any]]:
    """How many programs a kernel needs, and its constants. The span is a power of two, so few builds are needed."""
    (dim, rank), runs = directions.shape, cdiv(hidden.shape[0], tile.rows)
    shares = min(cdiv(_programs(hidden, directions), runs), _MOST_SHARES)
    span = min(max(power_of_two(cdiv(dim, shares)), _LEAST_SPAN), cdiv(dim, tile.block) * tile.block)
    sizes = {"DIM": dim, "RANK": rank, "NARROW": block_for(rank), "ROWS": tile.rows, "BLOCK": tile.block, "SPAN": span}
    return runs * cdiv(dim, span), sizes | tile.options


def _programs(hidden: Tensor, directions: Tensor) -> int:
    return _tiles(directions).programs * _triton.card_of(hidden.device).processors


def _tiles(directions: Tensor) -> DialTiles:
    return NARROW if directions.shape[1] <= 16 else WIDE
