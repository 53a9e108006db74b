"""A trained adapter."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AllowInfNan

from interp.analyzers.steering.dial.edits import DialSteer, FilmSteer
from interp.analyzers.steering.dial.view import dial_report
from interp.analyzers.steering.fitted import Steering
from interp.analyzers.steering.steer import Steer
from interp.errors import InterpError
from interp.report import Block

Control = Annotated[float, AllowInfNan()]
INFINITE = 1e30
"""Stands for infinity, which JSON cannot record. The adapter is saturated long before."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedDIAL(Steering):
    """`with model.edit(dial.with_control(2)):` steers, by at most `dial.bound` in any coordinate."""

    control: Control | tuple[Control, ...] = 1.0
    """Above 0 towards the positive continuations, below 0 towards the negative. Infinity is allowed."""
    adapter: Literal["dial", "film"] = "dial"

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
        site, held = self.metrics["site"], self.tensors
        if self.adapter == "dial":
            settings = {"temperature": self.settings["temperature"], "scale": self.metrics["scale"]}
            return DialSteer(site, strength=self.control, directions=held["directions"], gate=held["gate"], **settings)
        if "film.gain" not in held:
            raise InterpError("This adapter was fitted with film_rate=None, so it has no FiLM baseline.")
        return FilmSteer(site, strength=self.control, gain=held["film.gain"], shift=held["film.shift"])

    def findings(self) -> list[Block]:
        return dial_report(self)

    def _level(self, value: float) -> float:
        return math.copysign(INFINITE, value) if math.isinf(value) else value
