"""What the kernels raise, and the checks of arguments that both share."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class KernelError(ValueError):
    """A kernel was called wrongly. Raised before any native code runs."""


class KernelWarning(UserWarning):
    """A kernel is taking a slower path than it could."""


def check_floats(**tensors: Any) -> None:
    """Each is a dense floating-point tensor, on the device of the first."""
    first = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise KernelError(f"`{name}` must be a tensor, not a {type(tensor).__name__}.")
        if tensor.dtype not in _FLOATS:
            raise KernelError(f"`{name}` is {tensor.dtype}; it must be float32, bfloat16, float16 or float64.")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise KernelError(f"`{name}` must be a dense tensor, not a sparse or nested one.")
        first = tensor if first is None else first
        if tensor.is_cpu and first.is_cpu:  # quicker than comparing devices, which counts in a decode step
            continue
        if tensor.device != first.device:
            raise KernelError(
                f"`{name}` is on {tensor.device} but `{next(iter(tensors))}` is on {first.device}. "
                "Move them to one device."
            )
        if tensor.is_meta:
            raise KernelError(f"`{name}` is on the meta device, and has no data to compute on.")


def checked_number(name: str, value: Any, *, zero: bool = False) -> float:
    """A finite number above 0, or also 0 itself."""
    if type(value) is float and 0 < value < math.inf:
        return value
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise KernelError(f"`{name}` must be a plain number, not a {type(value).__name__}.")
    number = float(value)
    if not (0 <= number < math.inf if zero else 0 < number < math.inf):
        raise KernelError(f"`{name}` must be finite and {'at least' if zero else 'above'} 0, not {value}.")
    return number
