"""What the Triton kernels share: launching, and the places where the interpreter needs other code than a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_INTERPRETED = tl.constexpr(INTERPRETED)
_FUSED = {"enable_fp_fusion": True}  # a default that Triton is turning off
_CURRENT_DEVICE = contextlib.nullcontext()


class Tile(NamedTuple):
    """The shape of one program's work, and how Triton is to build it."""

    rows: int
    block: int
    warps: int
    stages: int = 1
    registers: int | None = 255
    """The most for each thread. Left to itself, ptxas spills a little to get under 128 or 168."""
    all_loads: bool = False
    """Whether to pipeline the loads that feed no product too, in the attention kernels' main loops."""

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def _interpreted_steps(start: Any, stop: Any, step: Any = 1, num_stages: Any = None) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


steps: Any = _interpreted_steps if INTERPRETED else tl.range
"""`range` for bounds known at run time, on which the interpreter of Triton 3.6 fails with NumPy 2.4."""


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """Halves go to the tensor cores. For float32 those are too coarse in one pass, and spill registers in three."""
    if _INTERPRETED:  # the interpreter multiplies the bit patterns of bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 to the nearest number of `dtype`. The interpreter would truncate to bfloat16."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        out = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        out = x.to(dtype)
    return out


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Any:
    """Runs on the device of the first argument, which need not be the current one. Returns the compiled kernel."""
    with _device_of(arguments[0]):
        return kernel[grid](*arguments, **constants, **_FUSED)


class RepeatedLaunch:
    """A kernel whose last arguments never change. After its first launch, Triton's search for a build is skipped.

    That search takes longer than a decode step. The kernel must not specialise on the arguments that do change.
    """

    def __init__(self, kernel: Any, programs: int, *fixed: Any, **constants: Any) -> None:
        self._kernel, self._grid, self._fixed, self._constants = kernel, (programs, 1, 1), fixed, constants
        self._built: Any = None

    def __call__(self, *changing: Any) -> None:
        if self._built is not None:
            with _device_of(changing[0]):
                self._built[self._grid](*changing, *self._fixed)
            return
        built = launch(self._kernel, self._grid, *changing, *self._fixed, **self._constants)
        if not INTERPRETED:  # a build takes every argument by position, constants included
            named = self._kernel.arg_names[len(changing) + len(self._fixed) :]
            self._built, self._fixed = built, (*self._fixed, *(self._constants[name] for name in named))


@functools.cache
def with_best_stages(kernel: Any, tile: Tile) -> Any:
    """The kernel, timed on first use at each depth of pipelining that fits. The order of its sums stays the same."""
    configs = [triton.Config({}, **tile._replace(stages=stages).options) for stages in (2, 3, 4, 5)]
    return triton.autotune(configs, [one.name for one in kernel.params if one.is_constexpr])(kernel)


def _device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager:
    is_current = not tensor.is_cuda or tensor.get_device() == torch.cuda.current_device()
    return _CURRENT_DEVICE if is_current else torch.cuda.device(tensor.device)


def block_for(size: int) -> int:
    """The least power of two that holds `size` and that `tl.dot` takes."""
    return max(power_of_two(size), 16)


def power_of_two(size: int) -> int:
    """The least that holds `size`. Triton's own helpers take microseconds a call."""
    return 1 << max(size - 1, 0).bit_length()


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


class Card(NamedTuple):
    """What a launch needs to know of the GPU."""

    capability: int
    processors: int
    memory: int


@functools.cache
def card_of(device: torch.device) -> Card:
    """The interpreter is given a few processors, so that work is still split."""
    if device.type != "cuda":
        return Card(80, 4, 2**33)
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.total_memory)
