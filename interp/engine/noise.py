"""Measures how far rounding moves a model's output, where its passes are not computed in float32 throughout."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from interp.engine.runner import Runner
from interp.engine.runtime.float32 import native_arithmetic, quantised_layers
from interp.engine.runtime.matmul import HALF

NOISE = "Rounding"
"""The first word of the caution."""
_TOP = 20
_NEGLIGIBLE = 5e-3
_DITHER = 2.0**-4


def noise_caution(model: Runner, outputs: Callable[[], Tensor], logits: bool) -> str | None:
    """`outputs` runs the model on some inputs. Of `logits`, the largest log-probabilities are compared."""
    quantised, rounds = quantised_layers(model.architecture.module), model.precision in HALF
    if not (quantised or rounds):
        return None
    with model.hook_set.suspended(), ExitStack() as hooks:
        found = outputs().cpu().double()
        for layer in quantised:
            hooks.enter_context(layer.register_forward_hook(_dithered, prepend=True, with_kwargs=True))
        with model.computing("float32"):
            other = outputs().cpu().double()
    if logits:
        top = other.topk(min(_TOP, other.shape[-1])).indices
        found, other = (one.log_softmax(-1).gather(-1, top) for one in (found, other))
    if (noise := float((found - other).abs().max())) < _NEGLIGIBLE and not rounds:
        return None
    moved = "the likeliest tokens' log-probabilities" if logits else "the output"
    where = "its quantised layers" if quantised else str(model.precision).removeprefix("torch.")
    remedy = "Load it unquantised" if quantised else "Use `interp.trace` without compute='native'"
    return (
        f"{NOISE} in {where} moves {moved} of {model.name} by up to {noise:.2g} on the first inputs, so effects of "
        f"that size may be noise. {remedy} for exact numbers."
    )


def _dithered(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The mean over two opposite changes of the input. A linear layer gives the same, but rounds otherwise."""
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point() and isinstance(output, Tensor)):
        return output
    with native_arithmetic():
        shares = torch.rand(args[0].shape, generator=torch.Generator().manual_seed(0)) - 0.5
        x, change = args[0].float(), 1 + _DITHER * shares.to(args[0].device)
        up, down = (
            layer.forward((x * by).to(args[0].dtype), *args[1:], **kwargs).float() for by in (change, 2 - change)
        )
    return (up + down) / 2
