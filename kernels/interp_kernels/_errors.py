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
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise KernelError(f"`{name}` must be a tensor, not a {type(tensor).__name__}.")
        if tensor.dtype not in _FLOATS:
            raise KernelError(f"`{name}` is {tensor.dtype}; it must be float32, bfloat16, float16 or float64.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise KernelError(f"`{name}` must be a dense tensor with data, not a sparse, nested or meta one.")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise KernelError(
                f"`{name}` is on {tensor.device} but `{next(iter(tensors))}` is on {device}. Move them to one device."
            )


def checked_number(name: str, value: Any, *, zero: bool = False) -> float:
    """A finite number above 0, or also 0 itself."""
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise KernelError(f"`{name}` must be a plain number, not a {type(value).__name__}.")
    number = float(value)
    if not (0 <= number < math.inf if zero else 0 < number < math.inf):
        raise KernelError(f"`{name}` must be finite and {'at least' if zero else 'above'} 0, not {value}.")
    return number
