"""What the three methods' artifacts share: they are edits, and they export themselves."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from interp.analyzers.artifact import Artifact
from interp.analyzers.steering.export import export_files
from interp.analyzers.steering.steer import Steer
from interp.engine import Model
from interp.errors import InterpError

Levels = float | tuple[float, ...]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Artifact, ABC):
    """`with model.edit(artifact):` steers. `data["modules"]` and `tensors["sample"]` serve its export."""

    knob: ClassVar[str] = "strength"
    """The setting of use that says how hard to steer."""

    def __post_init__(self) -> None:
        if (given := getattr(self, self.knob)) is not None:
            object.__setattr__(self, self.knob, self._levels(given))

    @abstractmethod
    def steer(self) -> Steer:
        """The edit, with the settings of use applied and no model checked."""

    def edits(self, model: Model) -> list[Steer]:
        self.check(model)
        return [self.steer().to(model.device)]

    def exports(self) -> dict[str, bytes]:
        steer = self.steer()
        single = steer.at_strength(steer.strength[0]) if isinstance(steer.strength, tuple) else steer
        return export_files(single, self.data["modules"][steer.site], self.tensors["sample"], self.model)

    def turned_to(self, levels: Any) -> Self:
        return replace(self, **{self.knob: levels})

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


def known_by(site: str) -> list[str]:
    """The sites by which a steer knows its model. What it does depends on the layers above its own, too."""
    return [site, "resid_post.-1"]
