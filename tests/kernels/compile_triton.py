"""Compiles every Triton kernel for GPUs that need not be present, and prints one line of JSON for each build.

    python -m tests.kernels.compile_triton [--all] [80 90]

The public functions are called on CPU tensors with the launch replaced by a compilation, so what is built has
the very constants and alignments that a GPU would be given. `--all` crosses dtypes, widths and ranks.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from interp_kernels import SummaryCache, _backends, _triton, dash_attention, dial
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class AbsentGPU:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps its builds by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def resources(built):
    """Spills go on the stack, so only a kernel that has one need be assembled again for ptxas's report."""
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(built.asm["cubin"])
        usage = output_of(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        spilled = 0
        if stack:
            ptx.write_text(built.asm["ptx"])
            target = re.search(r"\.target (\w+)", built.asm["ptx"])[1]
            report = output_of(get_ptxas(built.metadata.target.arch).path, "-v", "--gpu-name", target, ptx, "-o", cubin)
            spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return {"shared": built.metadata.shared, "registers": registers, "spilled": spilled}


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def attention(dtype, dim, group, queries, backward=False, padded=False, **options):
    q = torch.zeros(1, 2 * group, queries, dim, dtype=dtype, requires_grad=backward)
    k, valid = torch.zeros(1, 2, 1024, dim, dtype=dtype), torch.ones(1, 1024, dtype=torch.bool) if padded else None
    out = dash_attention(q, k, k, k[0, :, 0], valid=valid, backend="triton", **options)
    if backward:
        out.backward(torch.zeros_like(out))


def decoding(dtype, dim, group, capacity=8192, padded=False, **options):
    q, k = torch.zeros(1, 2 * group, 1, dim, dtype=dtype), torch.zeros(1, 2, 1024, dim, dtype=dtype)
    cache, valid = SummaryCache(capacity), torch.arange(1025)[None] > 0 if padded else None
    cache.append(k, k)
    new, u = k[:, :, :1], torch.zeros(2, dim)
    dash_attention(q, new, new, u, valid=valid, cache=cache, append=True, backend="triton", **options)


def steering(dtype, dim, rank, **options):
    hidden = torch.zeros(64, dim, dtype=dtype, requires_grad=True)
    dial(hidden, torch.zeros(dim, rank), torch.zeros(dim), 1.0, backend="triton", **options).sum().backward()


def cases(everything):
    yield attention, {"dtype": torch.bfloat16, "dim": 128, "group": 16, "queries": 1024, "backward": True}
    yield attention, {"dtype": torch.bfloat16, "dim": 128, "group": 4, "queries": 1024, "padded": True, "alpha": 1.25}
    yield decoding, {"dtype": torch.bfloat16, "dim": 128, "group": 4, "capacity": 100_000}
    yield steering, {"dtype": torch.bfloat16, "dim": 4096, "rank": 16, "strict": True}
    if not everything:
        return
    for dtype, (dim, group) in itertools.product(DTYPES, [(64, 3), (80, 1), (128, 4), (256, 2)]):
        if (dtype, dim) == (torch.float32, 256):  # which the torch path takes
            continue
        shape = {"dtype": dtype, "dim": dim, "group": group, "padded": dim < 128}
        yield attention, shape | {"queries": 1024, "backward": True}
        yield decoding, shape
    yield decoding, {"dtype": torch.bfloat16, "dim": 128, "group": 16, "capacity": 500_000}
    for chunk_size, alpha in [(16, 3.0), (100, 2.0)]:
        options = {"chunk_size": chunk_size, "alpha": alpha, "prior": "raw"}
        yield attention, {"dtype": torch.bfloat16, "dim": 64, "group": 7, "queries": 5, "backward": True} | options
        yield decoding, {"dtype": torch.bfloat16, "dim": 64, "group": 7} | options
    for dtype, (dim, rank) in itertools.product(DTYPES, [(768, 16), (4096, 32), (100, 5), (4096, 64)]):
        yield (
            steering,
            {"dtype": dtype, "dim": dim, "rank": rank, "strict": dim == 768, "phi": "rms" if dim > 100 else "identity"},
        )


def compile_case(call, arguments, capability, seen):
    def compile_instead(kernel, grid, *given, **constants):
        built = kernel.warmup(*given, grid=grid, **constants)
        if built.hash not in seen:
            seen.add(built.hash)
            name = f"{kernel.__module__}.{kernel.__name__}"
            line = {"kernel": name, "target": capability, **resources(built), "case": arguments}
            print(json.dumps(line, default=str), flush=True)

    triton.runtime.driver.set_active(AbsentGPU(capability))
    _triton.card_of = lambda device: _triton.Card(capability, 132, 80 * 2**30)
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_instead, kernel, grid)
    call(**arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("capabilities", nargs="*", type=int, default=[80, 90])
    options = parser.parse_args()
    _backends._device_obstacle = lambda device: None
    seen = set()
    for capability, (call, arguments) in itertools.product(options.capabilities, cases(options.all)):
        compile_case(call, arguments, capability, seen)


if __name__ == "__main__":
    main()
