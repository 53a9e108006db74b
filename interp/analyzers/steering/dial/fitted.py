"""A trained adapter, and its edits. Their `strength` is the control c."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from interp_kernels import dial, dial_bound
from jaxtyping import Float
from pydantic import AllowInfNan
from torch import Tensor

from interp.analyzers.fitting.steer import Hidden, Steer, Strength
from interp.analyzers.steering.dial.view import DialFindings, dial_report
from interp.analyzers.steering.fitted import Steering
from interp.engine import Feed, upcast
from interp.errors import InterpError
from interp.report import Block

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


Control = Annotated[float, AllowInfNan()]
INFINITE = 1e30
"""Stands for infinity, which JSON cannot record. The adapter is saturated long before."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedDIAL(Steering[DialFindings]):
    """`with model.edit(dial.with_control(2)):` steers, by at most `dial.bound` in any coordinate."""

    control: Control | tuple[Control, ...] = 1.0
    """Above 0 towards the positive continuations, below 0 towards the negative. Infinity is allowed."""
    adapter: Literal["dial", "film"] = "dial"
    """`dial`, or its baseline `film`."""

    knob: ClassVar[str] = "control"

    def with_control(self, control: Any) -> Self:
        """A number, or a list with one for each prompt of a call: a sweep is then one batch."""
        return self.with_strength(control)

    @property
    def film(self) -> Self:
        """The unbounded baseline that was trained beside it."""
        return replace(self, adapter="film")

    @property
    def bound(self) -> float:
        """From the weights alone: no input and no control changes a coordinate of the site by more."""
        steer = self.unchecked_edit()
        return steer.bound if isinstance(steer, DialSteer) else math.inf

    def unchecked_edit(self) -> Steer:
        site, held = self.found.metrics.site, self.tensors
        if self.adapter == "dial":
            settings = {"temperature": self.settings["temperature"], "scale": self.found.metrics.scale}
            return DialSteer(site, strength=self.control, directions=held["directions"], gate=held["gate"], **settings)
        if "film.gain" not in held:
            raise InterpError("This adapter was fitted with film_rate=None, so it has no FiLM baseline.")
        return FilmSteer(site, strength=self.control, gain=held["film.gain"], shift=held["film.shift"])

    def findings(self) -> list[Block]:
        return dial_report(self)

    def _level(self, value: float) -> float:
        return math.copysign(INFINITE, value) if math.isinf(value) else value
