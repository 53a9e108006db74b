"""Reads a linear layer's weights, also when it is adapted, quantised or offloaded."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.engine.runtime.float32 import float32_arithmetic, native_arithmetic, quantised_layers
from interp.engine.runtime.passes import evaluating, is_device_failure
from interp.errors import InterpError, first_line

_UNIT_SIZE = 64.0
"""Unit inputs this large keep a layer's weights from being rounded away beside its bias, and fit in float16."""


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`."""

    weight: Float[Tensor, "*head d_in d_out"]
    bias: Float[Tensor, "*head d_out"]


def upcast(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def detached_float(tensor: Tensor) -> Tensor:
    return upcast(tensor.detach())


def read_parameter(module: Any, name: str) -> Any:
    """A module's parameter, fetched if `device_map` has offloaded it; None if it has none of that name."""
    if (found := getattr(module, name, None)) is None or not found.is_meta:
        return found
    from accelerate.utils import align_module_device

    with align_module_device(module):
        if (found := getattr(module, name)).is_meta:
            raise InterpError(f"The {name} of this {type(module).__name__} is on the meta device, and has no values.")
        return found


def read_linear(module: Any, like: Tensor) -> Projection:
    """A plain layer's own parameters as `[d_in, d_out]`, not copied. `like` has the dtype and device of its input."""
    module = getattr(module, "original_component", module)  # inside a TransformerLens bridge
    if not _is_plain(module):
        return _measured(module, like)
    weight, bias = read_parameter(module, "weight").detach(), read_parameter(module, "bias")
    weight = weight.T if isinstance(module, nn.Linear) else weight
    return Projection(weight, weight.new_zeros(weight.shape[1]) if bias is None else bias.detach())


def is_read_in_place(module: Any, device: torch.device) -> bool:
    """Whether `read_linear` gives, on this device, the layer's own memory."""
    module = getattr(module, "original_component", module)
    return _is_plain(module) and module.weight.device == device


def is_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer and no more, be it adapted or quantised. Llama 4's router, for one, is more."""
    if not hasattr(module, "in_features") and not hasattr(module, "nf"):
        return False
    returns = type(module).forward.__code__.co_names if hasattr(type(module).forward, "__code__") else ()
    return "topk" not in returns


def _is_plain(module: Any) -> bool:
    from transformers.pytorch_utils import Conv1D

    plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
    return plain and type(module.weight.data) is Tensor and module.weight.is_floating_point()


def _measured(module: Any, like: Tensor) -> Projection:
    """The weights of an adapted or quantised layer, found by running it on unit vectors."""
    try:
        quantised = quantised_layers(module) == [module]
        arithmetic = native_arithmetic() if quantised else float32_arithmetic(module, like.dtype)
        with evaluating(module), torch.autocast(like.device.type, enabled=False), arithmetic:
            size = module.in_features
            units = torch.eye(size + 1, size, dtype=like.dtype, device=like.device) * _UNIT_SIZE  # the last row is zero
            outputs = detached_float(module.forward(units[None])[0])
    except (AttributeError, RuntimeError, TypeError) as error:
        if is_device_failure(error):
            raise
        raise InterpError(
            f"The weights of this {type(module).__name__} cannot be read ({first_line(error)}). "
            "Captures and edits still work."
        ) from error
    return Projection((outputs[:-1] - outputs[-1]) / _UNIT_SIZE, outputs[-1])
