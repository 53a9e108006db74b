"""The one memory budget, which decides how much of any work is done at once."""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from interp.errors import InterpError

T = TypeVar("T")

LIMIT_VARIABLE = "INTERP_MEMORY_GB"
_CPU_STEP_BYTES = 500_000_000
"""On a CPU, larger steps than this are no faster."""
_CGROUP = Path("/sys/fs/cgroup")
_CPU = torch.device("cpu")


class TooLargeError(InterpError):
    """Work was refused for the memory that it would need."""


@dataclass
class Budget:
    """Bytes that work may hold beside the model."""

    most: float
    step: float
    """What is worth holding for one step of work that does not gain from larger batches."""
    granted: float = 0
    """The largest step so far that could have been smaller."""

    @classmethod
    def of(cls, device: torch.device) -> "Budget":
        """Half of the free memory, rounded down to a power of two so that two runs form the same batches."""
        free = min(map(_free_on, {device, _CPU}))  # results and some sums are gathered on the host
        most = min(2.0 ** math.floor(math.log2(max(free, 2))), memory_limit()) / 2
        return cls(most, min(most, _CPU_STEP_BYTES) if device.type == "cpu" else most)

    def halved(self) -> "Budget":
        return Budget(self.granted / 2, min(self.step, self.granted / 2))


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending(budget: Budget) -> Iterator[Budget]:
    """All work in this block is sized by this budget, whatever it allocates meanwhile."""
    token = _budget.set(budget)
    try:
        yield budget
    finally:
        _budget.reset(token)


def at_once(
    bytes_each: float, most: int | None = None, budget: float | None = None, device: torch.device = _CPU
) -> int:
    """How many items fit in the budget, and at least one. `bytes_each` counts an item's temporary copies too.

    `most` keeps a step short, since an interruption costs the step in progress. `budget` asks for another size of
    step than the usual one. `device` matters only outside `trace` and `fit`, which have measured their model's.
    """
    current = _budget.get() or Budget.of(device)
    fitting = int(min(budget or current.step, current.most) // max(bytes_each, 1))
    if (count := max(min(fitting, most or fitting), 1)) > 1:
        current.granted = max(current.granted, count * bytes_each)
    return count


def slices(count: int, size: int) -> list[slice]:
    """Consecutive runs of `size` items among `count`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def longest_first(lengths: Sequence[int], size_for: Callable[[int], int]) -> list[list[int]]:
    """Batches of indexes, each of the size for its longest item. A lack of memory then shows at once."""
    waiting, batches = sorted(range(len(lengths)), key=lambda index: -lengths[index]), []
    while waiting:
        size = size_for(lengths[waiting[0]])
        batches.append(waiting[:size])
        del waiting[:size]
    return batches


def in_halves(work: Callable[[list[int]], T], batches: Sequence[list[int]]) -> Iterator[tuple[list[int], T]]:
    """Each batch with `work(batch)`. One that runs out of memory is halved, as are later ones of its size."""
    waiting, failed = list(reversed(batches)), math.inf
    while waiting:
        if len(rows := waiting.pop()) < failed:
            try:
                done = work(rows)
            except Exception as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                failed = len(rows)
            else:
                yield rows, done
                continue
            release_memory()  # here the traceback no longer holds the failed pass's tensors
        waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuses work that cannot be divided, before it starts, if it needs more than there is."""
    free, limit = (
        _free_on(device) + (psutil.swap_memory().free if device.type == "cpu" and needed > _CPU_STEP_BYTES else 0),
        memory_limit(),
    )
    if needed > min(free, limit):
        have = f"{LIMIT_VARIABLE} allows {_size(limit)}" if limit < free else f"{_size(free)} is free on {device}"
        raise TooLargeError(f"{what} needs about {_size(needed)} of memory, and {have}. {remedy}")


def memory_limit() -> float:
    """The bytes that the user allows beside the model."""
    text = os.environ.get(LIMIT_VARIABLE) or "inf"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise InterpError(f"{LIMIT_VARIABLE} is a positive number of gigabytes, such as 0.5; not {text!r}.")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether memory ran out, here or in the error's cause."""
    if error is None:
        return False
    # The CPU's allocator, MPS and cuBLAS raise a plain RuntimeError.
    phrases = ("out of memory", "allocate memory", "not enough memory", "alloc_failed", "bad_alloc")
    said = any(phrase in str(error).lower() for phrase in phrases)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError) or is_out_of_memory(error.__cause__)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def trim_heap() -> None:
    """Between the steps of work that had to be divided. glibc keeps freed tensors of under 32 MB for reuse, and their
    holes can come to as much as the step itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _free_on(device: torch.device) -> float:
    """Other accelerators than CUDA's are taken to share the host's memory, as Apple's do."""
    if device.type == "cuda":
        (free, total), held = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return min(free + torch.cuda.memory_reserved(device), allowed) - held
    return min(psutil.virtual_memory().available, _left_of_address_space(), _left_in_container())


def _left_of_address_space() -> float:
    """Under `ulimit -v`."""
    if not hasattr(psutil, "RLIMIT_AS") or (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) < 0:
        return math.inf
    return limit - psutil.Process().memory_info().vms


def _left_in_container() -> float:
    """Under the limit of this process's cgroup or of any above it, as Docker and Slurm set. Cached files can go."""
    left = math.inf
    with suppress(OSError):
        own = _CGROUP / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # "max" is no limit
                limit = int((group / "memory.max").read_text())
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                left = min(left, limit - int(used["anon"]))
    return left


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count, 0) / 1e6:.3g} MB"
