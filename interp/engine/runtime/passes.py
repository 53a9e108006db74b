"""Sets up our own forward passes: eval mode, the device, and batches of prompts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import nn

from interp.engine.runtime.memory import TooLargeError, at_once, is_out_of_memory
from interp.errors import InterpError, first_line

# On a CPU, larger batches than this are no faster; an accelerator needs more to be kept busy.
_TOKEN_BUDGET = {"cpu": 2048}
_ACCELERATOR_BUDGET = 16384
# A pass costs about as much as this many tokens just for reading the weights, so less padding than this
# is cheaper than one more pass.
_FREE_PADDING = 64
_REPACKS = "support_avx512bf16_for_cpu"
"""With this set, a 4-bit layer of bitsandbytes rounds its scales to bfloat16 for good in its first pass in eval mode,
and computes in bfloat16 from then on. Our passes must neither change the user's weights nor depend on the processor."""


@contextmanager
def evaluating(module: nn.Module, grad: bool = False) -> Iterator[None]:
    """Eval mode, with each submodule's own mode restored. With `grad`, the graph leaves out the weights."""
    if grad and torch.is_inference_mode_enabled():
        raise InterpError("Gradients cannot be taken under `torch.inference_mode()`; call this outside it.")
    parts = list(module.modules())
    training = [part for part in parts if part.training]
    trainable = [weight for weight in module.parameters() if weight.requires_grad] if grad else []
    repacking = [part for part in parts if vars(part).get(_REPACKS)]
    try:
        for part in training:
            part.training = False
        for part in repacking:
            setattr(part, _REPACKS, False)
        for weight in trainable:
            weight.requires_grad_(False)
        with torch.set_grad_enabled(grad):
            yield
    finally:
        for part in training:
            part.training = True
        for part in repacking:
            setattr(part, _REPACKS, True)
        for weight in trainable:
            weight.requires_grad_(True)


def is_repacked(module: nn.Module) -> bool:
    """Whether a call of the user's own has moved its 4-bit layers to the bfloat16 kernel; see `_REPACKS`."""
    if not getattr(module, "is_quantized", False):
        return False
    states = (getattr(weight, "quant_state", None) for weight in module.parameters())
    return any(getattr(state, "packing_format_for_cpu", False) for state in states)


def is_device_failure(error: BaseException | None) -> bool:
    """Whether memory ran out or the device failed, here or in the error's cause. That says nothing of the model."""
    if error is None:
        return False
    return (
        isinstance(error, torch.AcceleratorError | TooLargeError)
        or is_out_of_memory(error)
        or is_device_failure(error.__cause__)
    )


def find_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InterpError(f"The device {device!r} is not available here: {first_line(error)}") from None


def token_budget(device: torch.device) -> int:
    """How many tokens to put through the model at once."""
    return _TOKEN_BUDGET.get(device.type, _ACCELERATOR_BUDGET)


def plan_batches(
    lengths: Sequence[int],
    device: torch.device,
    batch_size: int | None,
    pad: bool,
    new_tokens: int = 0,
    row_bytes: Callable[[int], float] = lambda length: 0,
) -> list[list[int]]:
    """Indexes of prompts, grouped by length. The longest go first, so a lack of memory shows at once.

    `row_bytes` is the memory that one row of so many tokens takes.
    """
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise InterpError(f"`batch_size` is a positive whole number, not {batch_size!r}.")
    budget = token_budget(device)
    free = _FREE_PADDING * (1 + new_tokens) if device.type == "cpu" else budget
    batches: list[list[int]] = []
    width = waste = most = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        gap = width - lengths[index]
        size = len(batches[-1]) + 1 if batches else 0
        fits = size <= batch_size if batch_size else size <= most and waste + gap <= free
        if batches and fits and (pad or not gap):
            batches[-1].append(index)
            waste += gap
        else:
            batches.append([index])
            width, waste = lengths[index], 0
            # Decoding feeds one token of each row, and reads all the weights for it, so only memory limits its rows.
            rows = len(lengths) if new_tokens > 1 else max(min(budget // max(width, 1), len(lengths)), 1)
            most = at_once(row_bytes(width), rows, math.inf, device)
    return [sorted(batch) for batch in batches]
