"""The kernels beside the fastest SDPA, eager torch and a copy."""

from dataclasses import replace

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks import kernels
from benchmarks.gpu.worker import Cases, Machine
from benchmarks.kernel_inputs import CPU, GPU

_COPIES = 16  # of a recorded layer, side by side, so that a small model's fills the card


def recorded_inputs(machine: Machine) -> tuple[Tensor, ...]:
    """The layers' heads as if they were one layer's, with Gaussian values."""
    tensors, copies = load_file(str(machine.recorded), machine.device), 1 if machine.rehearsal else _COPIES
    q, k = (torch.cat([tensors[name] for name in sorted(tensors) if name[0] == kind], 1) for kind in "qk")
    q, k = q.repeat(copies, 1, 1, 1), k.repeat(copies, 1, 1, 1)
    return q, k, torch.randn_like(k), torch.zeros_like(k[0, :, 0])


def cases(machine: Machine) -> Cases:
    setup = replace(CPU, tokens=(512,), backends=("cpp",), rounds=1) if machine.rehearsal else GPU
    found: Cases = dict(kernels.cases(setup))
    longest = setup.tokens[-1]
    found[f"memory, {longest} tokens"] = lambda: {"MiB": round(kernels.peak_growth(setup, longest, setup.backends[0]))}
    authors = replace(setup, heads=16 * 2, kv_heads=2, tokens=(longest,))
    for name, case in kernels.cases(authors).items():
        if name.startswith(("decode", "prefill")):
            found[f"{name}, 2 KV heads"] = case
    if machine.recorded:
        found["prefill, recorded queries"] = lambda: kernels.prefill(setup, recorded_inputs(machine))
    return found
