"""What every call of ours shares: eval mode, and prompts grouped into batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import nn

from interp.errors import InterpError, first_line

# On a CPU, larger batches than this are no faster; an accelerator needs more to be kept busy.
_TOKEN_BUDGET = {"cpu": 2048}
_ACCELERATOR_BUDGET = 16384
# A pass costs about as much as this many tokens just for reading the weights, so less padding than this
# is cheaper than one more pass.
_FREE_PADDING = 64


@contextmanager
def evaluating(module: nn.Module, grad: bool = False) -> Iterator[None]:
    """Eval mode, with each submodule's own mode restored. With `grad`, the graph leaves out the weights."""
    if grad and torch.is_inference_mode_enabled():
        raise InterpError("Gradients cannot be taken under `torch.inference_mode()`; call this outside it.")
    training = [part for part in module.modules() if part.training]
    trainable = [weight for weight in module.parameters() if weight.requires_grad] if grad else []
    try:
        for part in training:
            part.training = False
        for weight in trainable:
            weight.requires_grad_(False)
        with torch.set_grad_enabled(grad):
            yield
    finally:
        for part in training:
            part.training = True
        for weight in trainable:
            weight.requires_grad_(True)


def find_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InterpError(f"The device {device!r} is not available here: {first_line(error)}") from None


def token_budget(device: torch.device) -> int:
    """How many tokens to put through the model at once."""
    return _TOKEN_BUDGET.get(device.type, _ACCELERATOR_BUDGET)


def plan_batches(
    lengths: Sequence[int], device: torch.device, batch_size: int | None, pad: bool, new_tokens: int = 0
) -> list[list[int]]:
    """Indexes of prompts, grouped by length. The longest go first, so a lack of memory shows at once."""
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise InterpError(f"`batch_size` is a positive whole number, not {batch_size!r}.")
    budget = token_budget(device)
    free = _FREE_PADDING * (1 + new_tokens) if device.type == "cpu" else budget
    batches: list[list[int]] = []
    width = waste = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        gap = width - lengths[index]
        size = len(batches[-1]) + 1 if batches else 0
        fits = size <= batch_size if batch_size else size * width <= budget and waste + gap <= free
        if batches and fits and (pad or not gap):
            batches[-1].append(index)
            waste += gap
        else:
            batches.append([index])
            width, waste = lengths[index], 0
    return [sorted(batch) for batch in batches]
