"""Entmax inside a Triton kernel, by the method of entmax.py. Rows hold `(alpha - 1)(z - max z)`, or -inf."""

import triton
import triton.language as tl

from interp_kernels._dash_attention import settings
from interp_kernels._dash_attention.triton_layout import INF, LOWEST

FLOOR = tl.constexpr(settings.FLOOR)


@triton.jit
def flagged(scores: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """-inf where not allowed, and inf for a score that is not finite, so that a maximum shows it."""
    return tl.where(allowed, tl.where(tl.abs(scores) < INF, scores, INF), -INF)


@triton.jit
def top_of(scores: tl.tensor) -> tl.tuple:
    """Of `flagged` rows: each one's highest score, whether it is spoilt, and whether it has a root to find."""
    top = tl.max(scores, 1)
    usable = tl.abs(top) < INF
    return tl.where(usable, top, 0.0), top == INF, usable


@triton.jit
def shifted(scores: tl.tensor, allowed: tl.tensor, top: tl.tensor, factor: float) -> tl.tensor:
    return tl.where(allowed, (scores - top[:, None]) * factor, LOWEST)


@triton.jit
def _raised(excess: tl.tensor, power: float, SQUARE: tl.constexpr) -> tl.tensor:
    """Of numbers that are not negative."""
    return excess * excess if SQUARE else tl.where(excess > 0, tl.exp2(power * tl.log2(tl.maximum(excess, FLOOR))), 0.0)


@triton.jit
def terms(x: tl.tensor, lift: tl.tensor, power: float, SQUARE: tl.constexpr) -> tl.tuple:
    """Each entry's share of the mass at this lift, and of the mass's slope."""
    excess = tl.maximum(x + lift[:, None], 0.0)
    mass = _raised(excess, power, SQUARE)
    return mass, excess if SQUARE else mass / tl.maximum(excess, FLOOR)


@triton.jit
def probabilities(x: tl.tensor, lift: tl.tensor, power: float, SQUARE: tl.constexpr) -> tl.tensor:
    excess = tl.maximum(x + lift[:, None], 0.0)
    return tl.where(excess > 0, tl.maximum(_raised(excess, power, SQUARE), FLOOR), 0.0)


@triton.jit
def lowest_lift(candidates: tl.tensor, power: float) -> tl.tensor:
    """That of a flat row."""
    return tl.exp2(-tl.log2(tl.maximum(candidates, 1).to(tl.float32)) / power)


@triton.jit
def unsettled(moving: tl.tensor, rounds: int, NEWTON: tl.constexpr) -> tl.tensor:
    return (rounds < (50 if NEWTON else 32)) & (tl.max(moving.to(tl.int32)) > 0)


@triton.jit
def improved(
    lift: tl.tensor, low: tl.tensor, high: tl.tensor, moving: tl.tensor, mass: tl.tensor, slope: tl.tensor,
    power: float, SQUARE: tl.constexpr, NEWTON: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One round: the next lift to try, the bounds of the root, and which rows still move. `high` is the answer."""
    if NEWTON:
        step = (mass - (tl.sqrt(mass) if SQUARE else _raised(mass, 1 - 1 / power, False))) / tl.maximum(slope, FLOOR)
        lift = tl.where(moving, lift - step, lift)
        high, moving = lift, moving & (step > (1e-4 if SQUARE else 1e-6) * lift)  # the step left squares its error
    else:
        low, high = tl.where(mass < 1, lift, low), tl.where(mass < 1, high, lift)
        lift = tl.sqrt(low) * tl.sqrt(high)
    return lift, low, high, moving


@triton.jit
def solve(
    x: tl.tensor, moving: tl.tensor, low: tl.tensor, power: float, SQUARE: tl.constexpr, NEWTON: tl.constexpr
) -> tl.tensor:
    """The lift of rows that are held whole."""
    lift = tl.full(moving.shape, 1.0, tl.float32)
    high, rounds = lift, 0
    while unsettled(moving, rounds, NEWTON):
        mass, slope = terms(x, lift, power, SQUARE)
        lift, low, high, moving = improved(
            lift, low, high, moving, tl.sum(mass, 1), tl.sum(slope, 1), power, SQUARE, NEWTON
        )
        rounds += 1
    return high
