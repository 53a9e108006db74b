"""The tile sizes of DashAttention's Triton kernels, by architecture. `make gpu-sweep` times the alternatives."""

from typing import NamedTuple

from torch import Tensor

from interp_kernels import _triton
from interp_kernels._triton import Tile


class Tiles(NamedTuple):
    """Rows are (token, head) pairs and a block is of keys, except where noted."""

    route: Tile
    """A block is of chunks."""
    shared: Tile
    gathered: Tile
    key_gradients: Tile
    partial_gradients: Tile
    merge: Tile
    """Rows are heads, and a block is of slots."""
    step_route: Tile
    """Rows are the scores that the solver holds at once, and a block is of chunks."""
    step_attend: Tile
    """Rows are the programs for each of the GPU's processors."""
    popular: float = 0.75
    """The share of a tile's tokens that must choose a chunk for the whole tile to read it."""
    segment: int = 8192
    """The rows from which one list is gathered."""
    autotuned: bool = True
    """Whether the depth of pipelining is found by timing, on first use."""


HOPPER = Tiles(
    route=Tile(64, 32, 4, 2),
    shared=Tile(128, 64, 8, 3),
    gathered=Tile(64, 64, 4, 3),
    key_gradients=Tile(32, 64, 8, 2),
    partial_gradients=Tile(64, 64, 4, 2),
    merge=Tile(4, 8, 2),
    step_route=Tile(16384, 128, 8),
    step_attend=Tile(3, 64, 4, 3),
)
"""For half-precision heads up to 128 wide. All of these are from the compiler's reports, and none spills."""
OTHER = HOPPER._replace(
    shared=Tile(64, 32, 4, 2),
    gathered=Tile(64, 64, 4, 2),
    key_gradients=Tile(32, 32, 8, 2),
    partial_gradients=Tile(64, 32, 4, 2),
    step_attend=Tile(3, 64, 4, 2),
)
"""Within 99 KiB of shared memory, the least of any sm_8x."""
WIDE = HOPPER._replace(
    route=Tile(32, 32, 8),
    shared=Tile(32, 32, 8, 2),
    gathered=Tile(32, 32, 8, 2),
    key_gradients=Tile(16, 16, 8),
    partial_gradients=Tile(16, 16, 8),
    merge=Tile(4, 4, 4),
    step_route=Tile(8192, 32, 8),
    step_attend=Tile(3, 32, 4, 2),
    autotuned=False,
)
"""As `OTHER`, for half-precision heads up to 256 wide."""
FLOAT32 = WIDE._replace(
    route=Tile(16, 16, 8), shared=Tile(16, 16, 8), gathered=Tile(16, 16, 8), step_attend=Tile(3, 16, 8)
)
"""Its products are not on tensor cores."""


def tiles_for(q: Tensor) -> Tiles:
    if q.element_size() > 2:
        return FLOAT32 if q.shape[3] > 16 else FLOAT32._replace(route=Tile(16, 128, 8))
    if q.shape[3] > 128:
        return WIDE
    return HOPPER if _triton.card_of(q.device).capability == 90 else OTHER
