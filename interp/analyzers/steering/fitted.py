"""What the three methods' artifacts share: they are edits, and they export themselves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from interp.analyzers.adjustable import Adjustable
from interp.analyzers.steering.export import export_files
from interp.analyzers.steering.steer import Steer
from interp.engine import Model


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Adjustable, ABC):
    """`with model.edit(artifact):` steers. `data["modules"]` and `tensors["sample"]` serve its export."""

    @abstractmethod
    def unchecked_edit(self) -> Steer:
        """The edit, with the settings of use applied and no model checked."""

    def edits(self, model: Model) -> list[Steer]:
        self.check(model)
        return [self.unchecked_edit().to(model.device)]

    def exports(self) -> dict[str, bytes]:
        steer = self.unchecked_edit()
        single = steer.at_strength(steer.strength[0]) if isinstance(steer.strength, tuple) else steer
        return export_files(single, self.data["modules"][steer.site], self.tensors["sample"], self.model)
