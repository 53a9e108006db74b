"""What the Triton kernels share, and the two places where the interpreter needs other code than a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_WIDEN = tl.constexpr(INTERPRETED)
ALL_REGISTERS = {"maxnreg": 255}
"""For kernels with large tiles, of which ptxas would otherwise spill a little to get under 128 or 168 registers."""


def _interpreted_steps(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


steps: Any = _interpreted_steps if INTERPRETED else tl.range
"""`range` for bounds known at run time, on which the interpreter of Triton 3.6 fails with NumPy 2.4."""


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """Halves go to the tensor cores. For float32 those are too coarse in one pass, and spill registers in three."""
    if _WIDEN:  # the interpreter multiplies the bit patterns of bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the device of the first argument, which need not be the current one."""
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else contextlib.nullcontext():
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # a default that Triton is turning off


def block_for(size: int) -> int:
    """The least power of two that holds `size` and that `tl.dot` takes."""
    return max(triton.next_power_of_2(size), 16)


def processors(tensor: torch.Tensor) -> int:
    """How many programs run at once. The interpreter is given a few, so that work is still split."""
    return torch.cuda.get_device_properties(tensor.device).multi_processor_count if tensor.is_cuda else 4
