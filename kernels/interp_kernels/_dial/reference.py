"""DIAL as its formula states it, differentiated by autograd."""

import torch
from torch import Tensor

EPSILON = 1e-6
"""Added to the mean square in the RMS norm."""


def forward(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> Tensor:
    """`h + t * a * tanh(D D^T phi(h))` for `[token, d]`; `a` is the ceiling `[d]` and `t` the throttle `[token]`."""
    h = hidden.to(directions.dtype)
    phi = h * (h.square().mean(-1, keepdim=True) + EPSILON).rsqrt() if rms else h
    limit = throttle[:, None] * ceiling
    out = (h + limit * torch.tanh(phi @ directions @ directions.T)).to(hidden.dtype)
    if strict:
        rounded = out.detach()
        out = out + (held_within(rounded, hidden.detach(), limit.detach()) - rounded).nan_to_num(0)
    return out


def held_within(out: Tensor, hidden: Tensor, limit: Tensor) -> Tensor:
    """Steps a rounded result one value back towards `hidden` wherever it has moved as far as the limit.

    A change equal to the limit counts, since the subtraction may have rounded down to it.
    """
    change = out.to(limit.dtype) - hidden.to(limit.dtype)
    return torch.where(change.abs() >= limit.abs(), torch.nextafter(out, hidden), out)
