"""A few numbers for each of a model's weights, which a change to any of its entries moves.

Weights are rounded to bfloat16 first, so a float32 model and its bfloat16 copy have the same sketches.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.wrappers import adapters_of
from interp.engine.weights.projections import read_parameter

Stage = dict[str, list[float]]
"""For each tensor, by name and shape: its norm, then its projections `u @ W @ v` on fixed vectors of signs."""

_PROJECTIONS = 4
_ENTRIES_AT_ONCE = {"cpu": 2**18}
_ON_ACCELERATOR = 2**24
_SUMMING = 1e-4
"""The share of a tensor's norm by which the order of float32 sums may move its projections."""
_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps
_SMALLEST_FLOAT16 = 1e-4
"""Entries near zero lose all their digits in float16, which moves the projections by less than this."""
_sketched = WeakTensorKeyDictionary()


def sketch_weights(architecture: Architecture, count: int | None, saved: Sequence[Stage] = ()) -> list[Stage]:
    """The first `count` stages, or all: what comes before the blocks, each block, and what comes after them.

    A tensor that is in the `saved` stages goes where it is there, since they may have been made with another record.
    """
    saved_at = {key: index for index, stage in enumerate(saved) for key in stage}
    last = len(architecture.blocks) + 1
    stage_of = dict.fromkeys(architecture.trunk.modules(), 0)
    for index, block in enumerate(architecture.blocks):
        stage_of |= dict.fromkeys(block.modules(), index + 1)
    if (
        architecture.known_family is not None
        and (norm := architecture.find(architecture.known_family.final_norm)) is not None
    ):
        stage_of[norm] = last
    stages: list[Stage] = [{} for _ in range(last + 1)[:count]]
    # Names count from the trunk, so that a model has the same ones with any head or none.
    trunk = next(path for path, part in architecture.module.named_modules() if part is architecture.trunk)
    seen: set[int] = set()
    for path, part in _acting_modules(architecture.module, ""):
        for name, stored in (*part._parameters.items(), *part._buffers.items()):
            if stored is None or id(stored) in seen or name in part._non_persistent_buffers_set:
                continue
            seen.add(id(stored))
            if type(stored.data) is Tensor and stored.is_floating_point() and stored.numel():
                key = f"{path}{name}".removeprefix(f"{trunk}.") + str(list(stored.shape)).replace(" ", "")
                if (stage := saved_at.get(key, stage_of.get(part, last))) < len(stages):
                    stages[stage][key] = _current_sketch(read_parameter(part, name))
    return stages


def changed_tensor(stages: Sequence[tuple[Stage, Stage]], rounded_twice: bool) -> str | None:
    """The first tensor that both sides have and that differs. `rounded_twice` says that only one side is float16."""
    share, floor = (_ROUNDING, _SMALLEST_FLOAT16) if rounded_twice else (_SUMMING, 0.0)
    for ours, theirs in stages:
        for key, (norm, *projections) in ours.items():
            if key in theirs and math.dist(projections, theirs[key][1:]) > (share * norm + floor) * _PROJECTIONS**0.5:
                return key.rpartition("[")[0]
    return None


def _acting_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Each module with its path. A layer whose adapters are off is the layer that they were put on."""
    if adapters_of(module) == []:
        module = module.get_base_layer()  # type: ignore[operator]
    yield path, module
    for name, child in module.named_children():
        yield from _acting_modules(child, f"{path}{name}.")


def bits_checksum(tensor: Tensor) -> tuple[Any, ...] | None:
    """Of a matrix's exact bits, at the speed of reading it. None unless its rows are whole 64-bit words."""
    if not tensor.is_contiguous() or tensor.ndim < 2 or tensor.shape[-1] * tensor.element_size() % 8:
        return None
    row_sums = tensor.detach().view(torch.uint8).view(torch.int64).sum(-1).flatten()
    return tensor.shape, tensor.dtype, hashlib.sha256(row_sums.cpu().numpy().tobytes()).digest()


def _current_sketch(tensor: Tensor) -> list[float]:
    """A tensor is sketched again only if its bits have changed, which is several times quicker to find out.

    Its version counter would not do: a change through `.data`, as when an adapter is merged, leaves that alone.
    """
    if (checksum := bits_checksum(tensor)) is None:
        return _sketch(tensor)
    if _sketched.get(tensor, (None,))[0] != checksum:
        _sketched[tensor] = checksum, _sketch(tensor)
    return list(_sketched[tensor][1])


@torch.no_grad()
def _sketch(tensor: Tensor) -> list[float]:
    matrix = torch.atleast_2d(tensor.detach()).flatten(0, -2)
    device, (height, width) = matrix.device, matrix.shape
    left, right = _signs(height, 1).to(device), _signs(width, 2).to(device)
    step = max(_ENTRIES_AT_ONCE.get(device.type, _ON_ACCELERATOR) // width, 1)
    squares, projections = left.new_zeros(1), left.new_zeros(_PROJECTIONS)
    with torch.autocast(device.type, enabled=False):
        for rows, signs in zip(matrix.split(step), left.split(step, dim=1), strict=True):
            rows = rows.to(torch.bfloat16).float()
            squares += rows.flatten().dot(rows.flatten())
            projections += (signs @ rows * right).sum(1)
    return [float(f"{value:.7g}") for value in torch.cat([squares.sqrt(), projections]).nan_to_num().tolist()]


@lru_cache(maxsize=32)
def _signs(length: int, side: int) -> Tensor:
    """`[projection, length]` of 1 and -1. Not from a generator, whose stream could change between versions."""
    bits = hashlib.shake_128(bytes([side])).digest(_PROJECTIONS * length)
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(bits), dtype=torch.uint8).view(_PROJECTIONS, length) % 2 * 2.0 - 1
