"""The steer that was scored, as an edit."""

from dataclasses import dataclass
from typing import ClassVar

from interp.analyzers.dc_sae.steering.view import steering_report
from interp.analyzers.fitting.adjustable import Adjustable, Levels, added
from interp.engine import Add, Model
from interp.report import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedDCSAESteering(Adjustable):
    """`with model.edit(artifact):` adds the variation features' direction at every token."""

    strength: Levels | None = None
    """By default the one that was scored."""

    texts: ClassVar[tuple[str, ...]] = ("samples",)

    def edits(self, model: Model) -> list[Add]:
        self.check(model)
        strength = self.settings["strength"] if self.strength is None else self.strength
        return [added(self.data["site"], self.tensors["vector"], strength)]

    def findings(self) -> list[Block]:
        return steering_report(self)
