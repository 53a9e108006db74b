"""Entmax in torch, by the method that the C++ and Triton paths use too.

With x = (alpha - 1)(z - max z) and n = 1 / (alpha - 1), the probabilities are [x + lift]+ ** n for the one
lift in (0, 1] at which they sum to 1. For alpha <= 2 the n-norm of [x + lift]+ is convex in the lift, so
Newton's method on it falls from 1 to the root without overshooting. Beyond 2 it is not, and bisection is used.
"""

import torch
from torch import Tensor

from interp_kernels._dash_attention.settings import FLOOR


def entmax(x: Tensor, alpha: float) -> Tensor:
    """Probabilities along the last axis from `(alpha - 1) z`, which is overwritten. -inf gets 0."""
    power = 1 / (alpha - 1)
    x -= x.amax(-1, keepdim=True)
    if power == 2:
        return _squares(x.add_(1))
    excess = x.add_(_newton(x, power) if power >= 1 else _bisection(x, power)).relu_()
    return torch.maximum(excess**power, excess.sign() * FLOOR)


def _squares(x: Tensor) -> Tensor:
    """`_newton` for alpha = 1.5 in five calls a round, since a decode step's time is mostly torch's cost per call."""
    close = 1 + torch.finfo(x.dtype).eps ** 0.5 / 16  # the step that follows squares this error
    for round_ in range(50):
        excess = x.relu()
        norm = torch.linalg.vector_norm(excess, 2, -1, True)
        x.addcdiv_(torch.addcmul(norm, norm, norm, value=-1), excess.sum(-1, True))
        if round_ >= 3 and not (norm > close).any():  # few rows need fewer rounds
            break
    return x.relu_().square_()


def _newton(x: Tensor, power: float) -> Tensor:
    lift = torch.ones_like(x[..., :1])
    for _ in range(50):
        excess = (x + lift).relu_()
        slopes = excess.sign() if power == 1 else excess ** (power - 1)
        mass = (slopes * excess).sum(-1, keepdim=True)
        step = (mass - mass ** (1 - 1 / power)) / slopes.sum(-1, keepdim=True)
        lift -= step
        if not (step > 8 * torch.finfo(x.dtype).eps * lift).any():
            break
    return lift


def _bisection(x: Tensor, power: float) -> Tensor:
    """Geometric, since the lift of a long flat row is as small as its length ** (1 - alpha)."""
    high = torch.ones_like(x[..., :1])
    low = high * x.shape[-1] ** (-1 / power)
    for _ in range(60 if x.dtype == torch.float64 else 32):
        middle = low.sqrt() * high.sqrt()
        short = (x + middle).relu_().pow_(power).sum(-1, keepdim=True) < 1
        low, high = torch.where(short, middle, low), torch.where(short, high, middle)
    return high
