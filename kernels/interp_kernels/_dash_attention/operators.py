"""The fast paths as torch operators, which gives them autograd and a place in compiled graphs."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from interp_kernels._backends import choose, exact_dtype, unit_stride, without_autocast
from interp_kernels._dash_attention import cpp_path, torch_path
from interp_kernels._dash_attention.settings import Settings

_SETTINGS = "SymInt chunk_size, float scale, float gamma, float sigma, float alpha, bool centered"
_INPUTS = f"Tensor q, Tensor k, Tensor v, Tensor summaries, Tensor? spans, str backend, {_SETTINGS}"
_WIDEST_TRITON_HEAD = 512  # bytes; wider ones spill registers


def path_name(backend: str, q: Tensor) -> str:
    too_wide = q.shape[3] * q.element_size() > _WIDEST_TRITON_HEAD
    limit = "Triton takes heads up to 256 wide, or 128 in float32" if too_wide else None
    return choose(backend, q, cpp_path.SOURCE, limit)


def path(backend: str, q: Tensor) -> ModuleType:
    """The module whose `routing_weights`, `forward` and `backward` are to run."""
    return module_of(path_name(backend, q))


def module_of(name: str) -> ModuleType:
    if name == "triton":
        from interp_kernels._dash_attention import triton_path

        return triton_path
    return cpp_path if name == "cpp" else torch_path


def forward(
    q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, backend: str, *settings: Any
) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp. Nothing of the routing is kept: the backward pass repeats it."""
    q, k, v, summaries = unit_stride(q), unit_stride(k), unit_stride(v), unit_stride(summaries)
    return path(backend, q).forward(
        q, k, v, summaries, spans if spans is None else spans.contiguous(), Settings(*settings)
    )


def _backward(
    gradient: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    summaries: Tensor,
    spans: Tensor | None,
    backend: str,
    *settings: Any,
) -> tuple[Tensor, ...]:
    tensors = map(unit_stride, (gradient, out, lse.contiguous(), q, k, v, summaries))
    with without_autocast(q):
        gradients = path(backend, q).backward(
            *tensors, spans if spans is None else spans.contiguous(), Settings(*settings)
        )
    return tuple(summed.to(q.dtype).contiguous() for summed in gradients)


forward_operator = torch.library.custom_op(
    "interp_kernels::dash_attention", forward, mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
_backward_operator = torch.library.custom_op(
    "interp_kernels::dash_attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor out, Tensor lse, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)


@forward_operator.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=exact_dtype(q))


@_backward_operator.register_fake
def _backward_shapes(gradient: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:4])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operator(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * (1 + len(ctx.settings))


forward_operator.register_autograd(_differentiate, setup_context=_save)
