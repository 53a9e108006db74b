"""Float32 matrix products by the fastest routine that the CPU has. Only the order of the sums differs."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

# On CPUs torch multiplies float32 with MKL, which on an AMD EPYC took 67 ms for 2000 x 768 x 3072 where
# oneDNN took 30. The operator is private, so its absence must cost only speed.
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
"""With AVX2 alone, oneDNN wins only on weights stored `[d_out, d_in]`: on GPT-2's it gave 18 GFLOPS to MKL's 30."""
_WORTH_IT = 2_000_000
"""Multiply-adds below which oneDNN's set-up costs more than it saves."""


def product(
    x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_in d_out"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "... d_out"]:
    """`x @ weight + bias`."""
    if not _suited(x, weight, bias):
        return torch.nn.functional.linear(x, weight.T, bias)
    multiply = _FrozenProduct.apply if x.requires_grad and torch.is_grad_enabled() else _multiply
    return multiply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    assert _ONEDNN is not None
    bias = None if bias is None else bias.contiguous()  # the operator ignores the strides of a bias
    return _ONEDNN(x, weight.T, bias, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    """The operator has no derivative of its own. This gives it one for its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight.detach())
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return product(grad.contiguous(), ctx.saved_tensors[0].T), None, None


class OneDNNMatmul(TorchFunctionMode):
    """`with OneDNNMatmul():` sends a model's linear layers through `product`.

    Results then agree with the user's own calls to float32 rounding rather than bit for bit, so analyzers use
    this and `capture` does not. `torch.backends.mkldnn.enabled = False` turns it off.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and args[1].ndim == 2:
            operands = (args[0], args[1].T, args[2] if len(args) > 2 else None)
        elif func is torch.addmm and not kwargs and len(args) == 3:  # GPT-2's layers
            operands = (args[1], args[2], args[0])
        else:
            return func(*args, **(kwargs or {}))
        return product(*operands) if _suited(*operands) else func(*args)


def _suited(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if _ONEDNN is None or not torch.backends.mkldnn.enabled or x.numel() * weight.shape[1] < _WORTH_IT:
        return False
    if torch.is_autocast_enabled("cpu") or (bias is not None and bias.shape != weight.shape[1:]):
        return False
    if not (weight.T.is_contiguous() or (weight.is_contiguous() and _WIDE)):
        return False  # on a slice of a wider matrix, as in a bridge, oneDNN is a hundred times slower
    parameters = [weight] if bias is None else [weight, bias]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in parameters):
        return False
    return all(
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in (x, *parameters)
    )
