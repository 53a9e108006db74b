"""The public functions of DIAL."""

import math
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from interp_kernels._backends import Backend, check_backend, exact_dtype, needs_operator, record, without_autocast
from interp_kernels._dial import operators, reference
from interp_kernels._errors import KernelError, check_floats, checked_number

_NAN_CONTROL = "`control` is NaN, or contains one. Any other value is safe, infinity included."
_SATURATED = 40  # tanh is 1 from here on, in float64 too


def dial(
    hidden: Tensor,
    directions: Tensor,
    gate: Tensor,
    control: float | Tensor,
    temperature: float | Tensor = 1.0,
    phi: Literal["rms", "identity"] = "rms",
    *,
    scale: float = 1.0,
    strict: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`dial(hidden, directions, gate, control=2.0)` steers, by at most `dial_bound(gate)` in any coordinate.

    Returns `hidden + scale * sigmoid(gate) * tanh(control / temperature) * tanh(D D^T phi(hidden))`, computed
    in at least float32 and rounded once. Gradients reach every argument that is a tensor.

    Args:
        hidden: `[..., d]`.
        directions: D, as `[d, rank]`.
        gate: `[d]`, before the sigmoid.
        control: A number, or a tensor over the leading axes of `hidden`: for `[batch, token, d]`, one per
            sequence is `[batch]` and one per token `[batch, token]`. An axis of length 1 is shared.
        temperature: Above 0. A tensor of one number can be learned.
        phi: "rms" divides `hidden` by its root mean square before the projection.
        scale: Widens the bound, which is otherwise below 1, for models with large activations.
        strict: Makes the bound hold for `result - hidden` too. Rounding can otherwise double a change in bfloat16.
        backend: Forces a path. `last_backend()` tells which one ran.
    """
    check_floats(hidden=hidden, directions=directions, gate=gate)
    check_backend(backend)
    if directions.ndim != 2 or not directions.numel() or hidden.shape[-1:] != directions.shape[:1]:
        raise KernelError(
            f"`directions` must be [d, rank] for `hidden` [..., d], not {list(directions.shape)} "
            f"for {list(hidden.shape)}."
        )
    if gate.shape != directions.shape[:1]:
        raise KernelError(f"`gate` must be [d] = {[len(directions)]}, not {list(gate.shape)}.")
    if phi not in ("rms", "identity"):
        raise KernelError(f"`phi` is 'rms' or 'identity', not {phi!r}.")
    exact = exact_dtype(hidden)
    ceiling = _ceiling(gate, scale, exact)
    throttle = _throttle(control, temperature, hidden)
    if not hidden.numel():
        return hidden.clone()
    tensors = (hidden.reshape(-1, hidden.shape[-1]), directions.to(exact), ceiling, throttle)
    with without_autocast(hidden):
        if backend == "reference":
            record(backend)
            return reference.forward(*tensors, phi == "rms", strict).view(hidden.shape)
        forward = operators.forward_operator if needs_operator(*tensors) else operators.forward
        return forward(*tensors, phi == "rms", bool(strict), backend).view(hidden.shape)


def dial_bound(gate: Tensor, *, scale: float = 1.0) -> Tensor:
    """`dial_bound(gate)` is `scale * sigmoid(max gate)`: no input or control moves any coordinate further.

    It is in float32, or in float64 if the gate is, and rounded as `dial` rounds it for such a `hidden`.
    """
    check_floats(gate=gate)
    if gate.ndim != 1 or not len(gate):
        raise KernelError(f"`gate` must be [d], not {list(gate.shape)}.")
    return _ceiling(gate, scale, exact_dtype(gate)).max()


def _ceiling(gate: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The most that each coordinate can move."""
    scale, opening = checked_number("scale", scale), gate.to(dtype).contiguous().sigmoid()
    return opening if scale == 1 else opening * scale


def _throttle(control: float | Tensor, temperature: float | Tensor, hidden: Tensor) -> Tensor:
    """`tanh(control / temperature)` for each row of `hidden`."""
    exact, leading = exact_dtype(hidden), hidden.shape[:-1]
    if not isinstance(temperature, Tensor):
        temperature = checked_number("temperature", temperature)
    elif temperature.numel() != 1:
        raise KernelError(f"`temperature` is one number, not {list(temperature.shape)}.")
    else:
        temperature = _verified(_placed("temperature", temperature, hidden).reshape(()), positive=True)
    if isinstance(control, Tensor):
        if control.ndim > len(leading) or any(n not in (1, leading[axis]) for axis, n in enumerate(control.shape)):
            raise KernelError(
                f"`control` {list(control.shape)} does not match the leading axes of `hidden` {list(hidden.shape)}. "
                "Give one number, one per sequence [batch], or one per token [batch, token]."
            )
        control = _verified(_placed("control", control, hidden), positive=False)
    elif not isinstance(control, (float, int, Real)):
        raise KernelError(f"`control` must be a number or a tensor, not a {type(control).__name__}.")
    elif control != control:
        raise KernelError(_NAN_CONTROL)
    elif isinstance(temperature, Tensor) or torch.compiler.is_compiling():
        control = hidden.new_ones((), dtype=exact) * control
    else:
        return hidden.new_full((math.prod(leading),), math.tanh(control / temperature), dtype=exact)
    reach: Any = _SATURATED * temperature  # an infinite control would make the temperature's gradient 0 * inf
    throttle = torch.tanh(control.clamp(-reach, reach) / temperature)
    return throttle.view(*control.shape, *[1] * (len(leading) - control.ndim)).expand(leading).reshape(-1)


def _placed(name: str, tensor: Tensor, hidden: Tensor) -> Tensor:
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise KernelError(f"`{name}` must hold real numbers, not {tensor.dtype}.")
    if tensor.device != hidden.device and not (tensor.is_cpu and tensor.ndim == 0):
        raise KernelError(
            f"`{name}` is on {tensor.device} but `hidden` is on {hidden.device}. Move them to one device."
        )
    return tensor.to(hidden.device, exact_dtype(hidden))


def _verify(values: Tensor, positive: bool) -> Tensor:
    if positive and not 0 < (value := values.item()) < math.inf:
        raise KernelError(f"`temperature` must be finite and above 0, not {value}.")
    if not positive and values.isnan().any():
        raise KernelError(_NAN_CONTROL)
    return values.clone(memory_format=torch.contiguous_format)


# As an operator whose result is used, the check of values survives compilation.
_verify_operator = torch.library.custom_op("interp_kernels::dial_verify", _verify, mutates_args=())
_verify_operator.register_fake(lambda values, positive: values.new_empty(values.shape))
_verify_operator.register_autograd(lambda ctx, gradient: (gradient, None))


def _verified(values: Tensor, positive: bool) -> Tensor:
    return (_verify_operator if torch.compiler.is_compiling() else _verify)(values, positive)
