"""The card, the libraries, and the ceilings that no kernel can pass."""

import platform
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import torch

from benchmarks.gpu.worker import Cases, Machine
from benchmarks.kernel_inputs import GPU
from benchmarks.kernels import race


def description(machine: Machine) -> dict[str, object]:
    versions = {"python": platform.python_version()} | {
        name: version(name) for name in ("torch", "triton", "transformers")
    }
    if machine.rehearsal:
        return {"card": "none: this is a rehearsal on the CPU"} | versions
    card = torch.cuda.get_device_properties()
    return {
        "card": card.name,
        "GiB": round(card.total_memory / 2**30),
        "processors": card.multi_processor_count,
    } | versions


def ceilings(machine: Machine) -> dict[str, float]:
    """A copy counts the bytes read and those written."""
    side, setup = 128 if machine.rehearsal else 8192, replace(GPU, device=machine.device)
    square, long = (torch.randn(side * rows, side, device=setup.device, dtype=setup.dtype) for rows in (1, 8))
    seconds = race(setup, {"copy": long.clone, "product": lambda: square @ square}, repeats=10)
    return {
        "copy, GB/s": round(2 * long.nbytes / seconds["copy"] / 1e9),
        "bfloat16 product, TFLOP/s": round(2 * side**3 / seconds["product"] / 1e12),
    }


def cases(machine: Machine) -> Cases:
    return {"description": partial(description, machine), "ceilings": partial(ceilings, machine)}
