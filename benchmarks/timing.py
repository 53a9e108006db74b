"""Side-by-side timing, peak memory, and waits for the device."""

import gc
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from interp.engine import trim_heap


@dataclass(frozen=True)
class Comparison:
    ours: float
    peer: float
    ratio: float
    """The median, over the pairs, of our time divided by the peer's."""
    quartiles: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.quartiles
        return f"{self.ours:.3f} s against {self.peer:.3f} s: {self.ratio:.2f}x (quartiles {low:.2f} to {high:.2f})"


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = work(*args, **kwargs)
    return time.perf_counter() - start, result


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[0]


def compare(ours: Callable[[], object], peer: Callable[[], object], pairs: int = 21) -> Comparison:
    """Medians over interleaved pairs after a warm-up. Which side goes first alternates."""
    ours(), peer()
    times = []
    for pair in range(pairs):
        first, second = (seconds(work) for work in ((ours, peer) if pair % 2 else (peer, ours)))
        times.append((first, second) if pair % 2 else (second, first))
    low, middle, high = statistics.quantiles([a / b for a, b in times], n=4)
    return Comparison(*map(statistics.median, zip(*times, strict=True)), middle, (low, high))


def peak_gigabytes() -> float:
    """The most memory that this process has held, model and libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def extra_gigabytes(work: Callable[[], object]) -> float:
    """How far the memory of this process rises during a call. Linux only."""

    def resident(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e9

    gc.collect()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@contextmanager
def counting_syncs(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """A list that grows by one each time torch waits for a CUDA device, and tells the line that made it."""
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
        set_mode("warn")
        try:
            yield caught
        finally:
            set_mode("default")
