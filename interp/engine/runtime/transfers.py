"""Moves indexes and small operands to an accelerator without waiting for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`.

    A copy from ordinary host memory is staged before the call returns, so the source may change at once. That holds
    neither for pinned memory nor on MPS, and a copy to the host has to be waited for.
    """
    staged = tensor.is_cpu and device.type not in ("cpu", "mps") and not tensor.is_pinned()
    return tensor.to(device, dtype, non_blocking=staged)


def indexes_for(values: Tensor, *indexes: Any) -> tuple[Any, ...]:
    """`values[indexes_for(values, rows, mask)]`. A mask on the device would be read back to count its entries."""
    found: list[Any] = []
    for index in indexes:
        if isinstance(index, Tensor) and index.device != values.device:
            parts = index.nonzero(as_tuple=True) if index.dtype == torch.bool else [index]
            found += [upload(part, values.device) for part in parts]
        else:
            found.append(index)
    return tuple(found)


def pick(values: Tensor, *indexes: Any) -> Tensor:
    """`values[*indexes]`, for indexes on the host."""
    return values[indexes_for(values, *indexes)]


def widest(tensor: Tensor) -> Tensor:
    """In float64, on its own device. Apple's MPS has no float64, so from there it comes to the host."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
