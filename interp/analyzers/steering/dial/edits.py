"""The adapters as edits. Their `strength` is the control c."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from interp_kernels import dial, dial_bound
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.steer import Hidden, Steer, Strength
from interp.engine import Feed, upcast

_EPSILON = 1e-6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DialSteer(Steer):
    """`h + scale * sigmoid(gate) * tanh(c / temperature) * tanh(D D' rms(h))`, at every position."""

    directions: Float[Tensor, "d rank"]
    gate: Float[Tensor, "d"]
    temperature: float
    scale: float

    formula: ClassVar[str] = "dial"

    @property
    def width(self) -> int:
        return len(self.gate)

    @property
    def bound(self) -> float:
        return float(dial_bound(self.gate.detach().float(), scale=self.scale))

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        control = strength.flatten() if isinstance(strength, Tensor) else strength
        directions, gate = self.directions.to(hidden.device), self.gate.to(hidden.device)
        # Strict, so that the bound holds for the change that is really made, in half precision too.
        return dial(hidden, directions, gate, control, self.temperature, scale=self.scale, strict=True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FilmSteer(Steer):
    """The baseline, `h + c * (gain * rms(h) + shift)`, which has no bound."""

    gain: Float[Tensor, "d"]
    shift: Float[Tensor, "d"]

    formula: ClassVar[str] = "film"

    @property
    def width(self) -> int:
        return len(self.gain)

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        normalised = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + _EPSILON)
        return (h + strength * (self.gain.to(h) * normalised + self.shift.to(h))).to(hidden.dtype)
