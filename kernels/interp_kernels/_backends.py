"""Which implementation a call runs."""

import contextlib
import functools
import importlib.util
import threading
import warnings
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from interp_kernels._errors import KernelError, KernelWarning
from interp_kernels._native.build import BuildError, library

Backend = Literal["auto", "reference", "torch", "cpp", "triton"]
_NAMES = get_args(Backend)
_last = threading.local()
_warned: set[str] = set()


def last_backend() -> str | None:
    """`dial(...); last_backend()` is "cpp", say: the path that this thread's latest kernel call took."""
    return getattr(_last, "name", None)


def record(name: str) -> None:
    _last.name = name


def check_backend(backend: str) -> None:
    if backend not in _NAMES:
        raise KernelError(f"`backend` is one of {', '.join(_NAMES)}, not {backend!r}.")


def choose(backend: str, tensor: Tensor, source: Path, triton_limit: str | None) -> str:
    """The fastest path that suits the tensor, or the forced one if it can run.

    `source` is the kernel's C++, and `triton_limit` says why its Triton path cannot take these shapes.
    """
    if backend == "auto":
        backend = _automatic(tensor, source, triton_limit)
    elif backend != "torch":
        obstacle = _cpp_obstacle(tensor, source) if backend == "cpp" else triton_limit or _triton_obstacle(tensor)
        if obstacle:
            raise KernelError(f"backend={backend!r} cannot run: {obstacle}. backend='torch' runs anywhere.")
    record(backend)
    return backend


def needs_operator(*tensors: Tensor) -> bool:
    """Whether a call must pass through torch's dispatcher, which costs about as much as a decode step."""
    return torch.compiler.is_compiling() or (torch.is_grad_enabled() and True in [t.requires_grad for t in tensors])


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager:
    """The kernels set their own precision, and autocast would lower it on some paths only."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def exact_dtype(tensor: Tensor) -> torch.dtype:
    """What sums over this tensor are kept in."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def unit_stride(tensor: Tensor) -> Tensor:
    """Native code follows any strides but the last."""
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def _automatic(tensor: Tensor, source: Path, triton_limit: str | None) -> str:
    if not tensor.is_cpu:
        return "torch" if triton_limit or not tensor.is_cuda or _triton_obstacle(tensor) else "triton"
    if not (obstacle := _cpp_obstacle(tensor, source)):
        return "cpp"
    if not _warned:
        _warned.add(obstacle)
        warnings.warn(f"interp_kernels is using its slower torch path: {obstacle}.", KernelWarning, stacklevel=2)
    return "torch"


def _cpp_obstacle(tensor: Tensor, source: Path) -> str | None:
    if not tensor.is_cpu:
        return f"the tensors are on {tensor.device}, not the CPU"
    try:
        library(source, tensor.dtype)
    except BuildError as error:
        return str(error)
    return None


def _triton_obstacle(tensor: Tensor) -> str | None:
    return "Triton does not take float64" if tensor.dtype == torch.float64 else _device_obstacle(tensor.device)


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from interp_kernels._triton import INTERPRETED

    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels are written for NVIDIA GPUs from sm_80 on"
    return None
