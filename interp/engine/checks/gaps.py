"""How far two tensors are apart, and how much of that rounding explains."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.runtime.transfers import widest
from interp.engine.sites import Site

Gaps = Iterator[tuple[Site, Float[Tensor, ""]]]
"""What a self-check measures: its error at each site."""
LENGTH = 6
"""Of the input that the self-checks run on."""


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding explains in a sum of this precision."""
    reduced = torch.get_float32_matmul_precision() != "highest"  # TF32 keeps 10 bits
    return max(4 * torch.finfo(dtype).eps, 4e-3 if reduced else 1e-4)


def relative_gap(ours: Tensor, theirs: Tensor, *parts: Tensor) -> float:
    """The largest difference, each vector judged against the largest entry that went into it."""
    return float(device_gap(ours, theirs, *parts))


def device_gap(ours: Tensor, theirs: Tensor, *parts: Tensor) -> Float[Tensor, ""]:
    """`relative_gap`, left on the device."""
    theirs = widest(theirs.detach())
    size = torch.stack([widest(part.detach().abs().amax(-1)).to(theirs) for part in (theirs, *parts)]).amax(0)
    difference = widest(ours.detach()).to(theirs) - theirs
    return (difference.abs().amax(-1) / size.clamp_min(1e-12)).nan_to_num(torch.inf).max()
