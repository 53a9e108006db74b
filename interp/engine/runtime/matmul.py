"""Float32 matrix products by the fastest routine that the device has, also over half-precision weights.

Only the order of the sums differs from a product with float32 weights, and no wide copy of a large weight is made.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

# On CPUs torch multiplies float32 with MKL, which on an AMD EPYC took 67 ms for 2000 x 768 x 3072 where
# oneDNN took 30. The operator is private, so its absence must cost only speed.
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 24
"""With AVX2 alone and weights stored `[d_in, d_out]`, oneDNN wins only up to so many rows: by a quarter at 15."""
_WORTH_IT = 2_000_000
"""Multiply-adds below which oneDNN's set-up costs more than it saves."""


HALF = (torch.float16, torch.bfloat16)

_SLAB, _SLAB_ON_ACCELERATOR = 2**21, 2**24
"""How many entries of a half-precision weight are widened at a time. A CPU's slab stays in its cache."""

_PARTS = {torch.float16: 2, torch.bfloat16: 3}
"""How many half-precision numbers it takes to hold the 24 bits of a float32 one."""
_SPLIT_OUTPUTS = 2**25

_kept = threading.local()
onednn_asked = ContextVar("onednn", default=False)
"""Whether `OneDNNMatmul` is in force."""


def product(
    x: Float[Tensor, "... d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, "d_out"] | None = None,
    onednn: bool = True,
) -> Float[Tensor, "... d_out"]:
    """`x @ weight + bias`, in the precision of `x`. Without `onednn`, a CPU sums as torch's own layers do."""
    if bias is not None and bias.dtype in HALF:
        bias = bias.to(x.dtype)
    if weight.dtype in HALF and x.dtype not in HALF:
        if weight.numel() <= _SLAB // 16 or _is_trained(weight, bias):
            return product(x, weight.to(x.dtype), bias, onednn)
    elif not (onednn and _suited(x, weight, bias)):
        return torch.nn.functional.linear(x, weight.T, bias)
    multiply = _FrozenProduct.apply if x.requires_grad and torch.is_grad_enabled() else _multiply
    return multiply(x.reshape(-1, x.shape[-1]), weight, bias, onednn).view(*x.shape[:-1], weight.shape[1])


def batched_product(
    x: Float[Tensor, "batch row d_in"], weight: Float[Tensor, "batch d_in d_out"]
) -> Float[Tensor, "batch row d_out"]:
    """`torch.bmm` in the precision of `x`, for the weights of heads or experts."""
    if weight.dtype == x.dtype or not len(weight):
        return torch.bmm(x, weight.to(x.dtype))
    at_once = _slab(weight) // weight[0].numel()
    if not at_once or (x.requires_grad and torch.is_grad_enabled()):
        return torch.stack([product(*pair) for pair in zip(x, weight, strict=True)])
    buffer, pairs = _scratch(weight[:at_once], x), zip(x.split(at_once), weight.split(at_once), strict=True)
    parts = [torch.bmm(rows, buffer[: len(slab)].copy_(slab)) for rows, slab in pairs]
    return torch.cat(parts) if parts[1:] else parts[0]


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool) -> Tensor:
    if weight.dtype not in HALF:
        return _onednn(x, weight.T, bias)
    if x.dtype != torch.float32 or not _has_tensor_cores(weight.device):
        return _slab_product(x, weight, bias, onednn)
    total = split_product(x, weight)
    return total if bias is None else total.add_(bias)


def _slab_product(
    x: Float[Tensor, "row d_in"], weight: Tensor, bias: Tensor | None, onednn: bool
) -> Float[Tensor, "row d_out"]:
    """Widens the weight one run of its memory at a time."""
    by_output, total = weight.stride(0) == 1, x.new_empty(len(x), weight.shape[1])
    stored = weight.T if by_output else weight
    size = max(_slab(weight) // stored.shape[1], 1)
    buffer = _scratch(stored[:size], x)
    onednn = onednn and (_suited(x, buffer.T, None) if by_output else _suited(x[:, :size], buffer, None))
    linear = _onednn if onednn else torch.nn.functional.linear
    for start in range(0, len(stored), size):
        run = slice(start, start + size)
        slab = buffer[: len(stored) - start].copy_(stored[run])
        if by_output:
            total[:, run] = linear(x, slab, None if bias is None else bias[run])
        elif not start:
            total = linear(x[:, run].contiguous(), slab.T, bias)
        elif onednn:
            total += _onednn(x[:, run].contiguous(), slab.T, None)
        else:
            total.addmm_(x[:, run], slab)
    return total


def _scratch(narrow: Tensor, like: Tensor) -> Tensor:
    """Room for a wide copy, in the same order in memory. On a CPU each thread keeps one slab's worth: a new one
    for each product would leave the heap full of holes."""
    if not narrow.is_cpu or narrow.numel() > _SLAB or like.dtype != torch.float32:
        return torch.empty_like(narrow, dtype=like.dtype)
    if len(getattr(_kept, "slab", ())) != _SLAB:
        with torch.inference_mode(False):
            _kept.slab = torch.empty(_SLAB, dtype=torch.float32, device="cpu")
    order = sorted(range(narrow.ndim), key=narrow.stride, reverse=True)
    return (
        _kept.slab[: narrow.numel()]
        .view([narrow.shape[axis] for axis in order])
        .movedim(tuple(range(narrow.ndim)), order)
    )


def _onednn(x: Tensor, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None) -> Tensor:
    assert _ONEDNN is not None
    bias = None if bias is None else bias.contiguous()  # the operator ignores the strides of a bias
    return _ONEDNN(x, weight, bias, "none", [], "")


def split_product(x: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_in d_out"]) -> Float[Tensor, "row d_out"]:
    """For tensor cores: `x` as a sum of half-precision parts, whose exact products are summed in float32."""
    count, totals = _PARTS[weight.dtype], []
    for rows in x.split(max(_SPLIT_OUTPUTS // weight.shape[1], 1)):
        # A power of two brings each row's largest entry near 2**14, high in float16's narrow range.
        scale = (rows.abs().amax(1, keepdim=True).log2().ceil().clamp(-100, 128) - 14).exp2()
        rest, parts = rows / scale, []
        for _ in range(count):
            parts.append(rest.to(weight.dtype))
            rest = rest - parts[-1]
        totals.append(_half_product(torch.cat(parts), weight).unflatten(0, (count, len(rows))).sum(0) * scale)
    return torch.cat(totals) if totals[1:] else totals[0]


def _half_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight, out_dtype=torch.float32)


def _has_tensor_cores(device: torch.device) -> bool:
    """Those of sm_80 and later, which take bfloat16."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def _slab(weight: Tensor) -> int:
    return _SLAB if weight.is_cpu else _SLAB_ON_ACCELERATOR


def _is_trained(*parameters: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in parameters)


class _FrozenProduct(torch.autograd.Function):
    """Gives `_multiply` a derivative for its input. The graph holds the weight itself, and no wide copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool) -> Tensor:
        ctx.save_for_backward(weight.detach())
        return _multiply(x, weight, bias, onednn)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return product(grad.contiguous(), ctx.saved_tensors[0].T), None, None, None


class OneDNNMatmul(TorchFunctionMode):
    """`with OneDNNMatmul(model.device):` sends a model's linear layers through `product`, if that device is a CPU.

    Results then agree with the user's own calls to float32 rounding rather than bit for bit, so analyzers use
    this and `capture` does not. `torch.backends.mkldnn.enabled = False` turns it off.
    """

    def __init__(self, device: torch.device) -> None:
        self._acts = device.type == "cpu"  # elsewhere a mode would only slow every call

    def __enter__(self) -> None:
        if self._acts:
            self._token = onednn_asked.set(True)
            super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        if self._acts:
            super().__exit__(*raised)
            onednn_asked.reset(self._token)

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
    if not (weight.T.is_contiguous() or (weight.is_contiguous() and (_WIDE or x.numel() <= _FEW_ROWS * len(weight)))):
        return False  # on a slice of a wider matrix, as in a bridge, oneDNN is a hundred times slower
    parameters = [weight] if bias is None else [weight, bias]
    return not _is_trained(*parameters) and all(
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in (x, *parameters)
    )
