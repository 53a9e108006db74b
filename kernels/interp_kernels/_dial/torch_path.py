"""DIAL in torch operations: in place, on tiles of rows that stay in the cache between them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from interp_kernels._dial.reference import EPSILON, held_within

_CPU_TILE = 2**18  # numbers


def forward(hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool, strict: bool) -> Tensor:
    out = hidden.new_empty(hidden.shape)
    for rows in _tiles(hidden):
        h, t = hidden[rows].to(directions.dtype), throttle[rows, None]
        y = _tanh_of_half((h @ directions).mul_(2 * _inverse_norm(h, rms)) @ directions.T)
        if strict:
            limit = t * ceiling
            out[rows] = held_within(torch.addcmul(h, y, limit).to(out.dtype), hidden[rows], limit)
        else:
            torch.addcmul(h, y.mul_(ceiling), t, out=out[rows])
    return out


def backward(
    gradient: Tensor, hidden: Tensor, directions: Tensor, ceiling: Tensor, throttle: Tensor, rms: bool
) -> tuple[Tensor, ...]:
    dhidden, dthrottle = hidden.new_empty(hidden.shape), throttle.new_empty(throttle.shape)
    ddirections, dceiling = torch.zeros_like(directions), torch.zeros_like(ceiling)
    for rows in _tiles(hidden):
        h, upstream, t = hidden[rows].to(ceiling.dtype), gradient[rows].to(ceiling.dtype), throttle[rows, None]
        inverse = _inverse_norm(h, rms)
        z = (h @ directions).mul_(inverse)
        y = _tanh_of_half(2 * z @ directions.T)
        along = upstream * y
        dceiling.addmv_(along.T, t[:, 0])
        dthrottle[rows] = along @ ceiling
        dx = torch.addcmul(upstream, along, y, value=-1, out=y).mul_(ceiling)  # the throttle goes on the narrow side
        dz = (dx @ directions).mul_(t * inverse)
        ddirections.addmm_(dx.T, z * t).addmm_(h.T, dz)
        dh = torch.addmm(upstream, dz, directions.T)
        dhidden[rows] = dh.addcmul_(h, (z * dz).mean(-1, True) * inverse, value=-z.shape[1] / h.shape[1]) if rms else dh
    return dhidden, ddirections, dceiling, dthrottle


def _tanh_of_half(x: Tensor) -> Tensor:
    """In place. On a CPU, torch's sigmoid is several times faster than its tanh."""
    return x.sigmoid_().mul_(2).sub_(1)


def _inverse_norm(h: Tensor, rms: bool) -> Tensor | float:
    if not rms:
        return 1.0
    return torch.linalg.vector_norm(h, dim=-1, keepdim=True).square_().div_(h.shape[1]).add_(EPSILON).rsqrt_()


def _tiles(hidden: Tensor) -> Iterator[slice]:
    size = max(_CPU_TILE // hidden.shape[1], 1) if hidden.is_cpu else len(hidden)
    return (slice(first, first + size) for first in range(0, len(hidden), size))
