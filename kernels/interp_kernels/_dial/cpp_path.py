"""Calls dial.cpp."""

import struct
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from interp_kernels._native.build import FORMATS, library

SOURCE = Path(__file__).with_name("dial.cpp")
_PROBLEM = struct.Struct("12q")  # `Problem` in dial.cpp
_SMALLEST_SHARE = 2**15  # numbers; torch's own threshold for using another thread


def forward(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> Tensor:
    out = hidden.new_empty(hidden.shape)
    problem = _problem(hidden, directions, ceiling, throttle, rms, strict)
    library(SOURCE, hidden.dtype).forward(problem, c_void_p(out.data_ptr()))
    return out


def backward(
    gradient: Tensor, hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool
) -> tuple[Tensor, ...]:
    dim, rank = directions.shape
    dhidden, dthrottle = hidden.new_empty(hidden.shape), throttle.new_empty(throttle.shape)
    sums = directions.new_zeros(_shares(hidden), rank + 1, -(-dim // 16) * 16 + 16)
    pointers = (c_void_p(tensor.data_ptr()) for tensor in (gradient, dhidden, dthrottle, sums))
    problem = _problem(hidden, directions, ceiling, throttle, rms, False)
    library(SOURCE, hidden.dtype).backward(problem, *pointers, c_int64(sums.shape[2]))
    summed = sums[:, :, :dim].sum(0)
    return dhidden, summed[:rank].T, summed[rank].clone(), dthrottle


def _shares(hidden: Tensor) -> int:
    return max(min(torch.get_num_threads(), hidden.numel() // _SMALLEST_SHARE), 1)


def _problem(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> bytes:
    return _PROBLEM.pack(
        *(hidden.data_ptr(), hidden.stride(0), directions.data_ptr(), ceiling.data_ptr(), throttle.data_ptr()),
        *(FORMATS[hidden.dtype], len(hidden), *directions.shape, rms, strict, _shares(hidden)),
    )
