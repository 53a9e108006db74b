"""Each kernel against float64 at production shapes, on poisoned buffers."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import torch

from benchmarks import kernel_accuracy
from benchmarks.gpu.worker import Cases, Machine
from benchmarks.kernel_inputs import GPU, Setup


def as_on_another_card(setup: Setup, backend: str, tokens: int) -> object:
    """The tiles for other architectures, their autotuning, and so little memory that the work is cut into pieces."""
    from interp_kernels import _triton

    with patch.object(_triton, "card_of", lambda device: _triton.Card(80, 108, 2**28)):
        return kernel_accuracy.attention(setup, backend, tokens)


def cases(machine: Machine) -> Cases:
    backend, tokens, rows = ("cpp", 300, 33) if machine.rehearsal else ("triton", 1500, 3001)
    base, found = replace(GPU, device=machine.device, kv_heads=2), {}
    shapes = [(torch.bfloat16, *shape) for shape in product((4, 16, 1), (128, 64, 256))]
    shapes = [(torch.float32, 4, 128), *shapes, (torch.float16, 3, 64)]
    for index, (dtype, group, dim) in enumerate(shapes[:2] if machine.rehearsal else shapes):
        setup, padded = replace(base, dtype=dtype, heads=2 * group, dim=dim), index % 2 == 0
        name = f"attention, {str(dtype)[6:]}, groups of {group}, heads {dim} wide{', padded' * padded}"
        found[name] = partial(kernel_accuracy.attention, setup, backend, tokens, padded)
    found["attention, as on another card"] = partial(as_on_another_card, replace(base, heads=8), backend, tokens)
    for dtype, dim, rank in ((torch.bfloat16, 4096, 16), (torch.float16, 5120, 64), (torch.float32, 768, 16)):
        check = partial(kernel_accuracy.steering, replace(base, dtype=dtype), backend, rows, dim, rank)
        found[f"DIAL, {str(dtype)[6:]}, {dim} wide, rank {rank}"] = check
    return found
