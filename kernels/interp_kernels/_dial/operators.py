"""The fast paths as torch operators, which gives them autograd and a place in compiled graphs."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from interp_kernels._backends import choose, unit_stride, without_autocast
from interp_kernels._dial import cpp_path, torch_path

_HIGHEST_TRITON_RANK = 64


def _path(backend: str, hidden: Tensor, rank: int) -> ModuleType:
    limit = f"Triton takes ranks up to {_HIGHEST_TRITON_RANK}" if rank > _HIGHEST_TRITON_RANK else None
    name = choose(backend, hidden, cpp_path.SOURCE, limit)
    if name == "triton":
        from interp_kernels._dial import triton_path

        return triton_path
    return cpp_path if name == "cpp" else torch_path


def forward(
    hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool, backend: str
) -> Tensor:
    """`reference.forward`, on the chosen path."""
    path = _path(backend, hidden, directions.shape[1])
    return path.forward(
        unit_stride(hidden), directions.contiguous(), ceiling.contiguous(), throttle.contiguous(), rms, strict
    )


forward_operator = torch.library.custom_op("interp_kernels::dial", forward, mutates_args=())


@torch.library.custom_op("interp_kernels::dial_backward", mutates_args=())
def _backward_operator(
    gradient: Tensor, hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    path = _path(backend, hidden, directions.shape[1])
    small = (tensor.contiguous() for tensor in (directions, ceiling, throttle))
    with without_autocast(hidden):
        dhidden, ddirections, dceiling, dthrottle = path.backward(
            gradient.contiguous(), unit_stride(hidden), *small, rms
        )
    return dhidden, ddirections.contiguous(), dceiling, dthrottle


@forward_operator.register_fake
def _forward_shape(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(hidden.shape)


@_backward_operator.register_fake
def _backward_shapes(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:4])


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.rms, _, ctx.backend = inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operator(gradient, *ctx.saved_tensors, ctx.rms, ctx.backend), None, None, None


forward_operator.register_autograd(_differentiate, setup_context=_save)
