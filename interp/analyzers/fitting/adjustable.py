"""An artifact that is an edit with a strength, which can be turned and swept."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.display import Findings
from interp.engine import Add
from interp.errors import InterpError

Levels = float | tuple[float, ...]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Adjustable(Artifact[Findings]):
    """`with model.edit(artifact.with_strength(2)):` steers harder."""

    knob: ClassVar[str] = "strength"
    """The subclass's setting of use that says how hard to steer."""

    def __post_init__(self) -> None:
        if (given := getattr(self, self.knob)) is not None:
            object.__setattr__(self, self.knob, self._levels(given))

    def with_strength(self, strength: Any) -> Self:
        """A number, or a list with one for each prompt of a call: a sweep is then one batch."""
        return replace(self, **{self.knob: strength})

    def _levels(self, given: Any) -> Levels:
        plain = given.tolist() if hasattr(given, "tolist") else given
        several = isinstance(plain, list | tuple | range)
        values = list(plain) if several else [plain]
        levels = tuple(self._level(float(value)) for value in values if isinstance(value, int | float))
        if not levels or len(levels) < len(values) or not all(map(math.isfinite, levels)):
            raise InterpError(f"The {self.knob} is a number, or a list with one for each prompt, not {given!r:.60}.")
        return levels if several else levels[0]

    def _level(self, value: float) -> float:
        return value


def added(site: str, vector: Tensor, strength: Levels) -> Add:
    """Several strengths give each prompt its own multiple."""
    if isinstance(strength, tuple):
        return Add(site, torch.stack([level * vector for level in strength]))
    return Add(site, vector, strength)
