"""The base of the fitted steers' artifacts, which are edits and export themselves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.steering.export import EXPORT_NAMES, export_files
from interp.analyzers.steering.steer import Steer
from interp.engine import Model

_TEST_POSITIONS = 16


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Adjustable, ABC):
    """`with model.edit(artifact):` steers. `data["modules"]` serves its export."""

    texts: ClassVar[tuple[str, ...]] = ("sample",)
    """Earlier artifacts hold the activations of a text, from which it can be recovered."""
    export_names: ClassVar[tuple[str, ...]] = EXPORT_NAMES

    @abstractmethod
    def unchecked_edit(self) -> Steer:
        """The edit, with the settings of use applied and no model checked."""

    def edits(self, model: Model) -> list[Steer]:
        self.check(model)
        return [self.unchecked_edit().to(model.device)]

    def exports(self) -> dict[str, bytes]:
        steer = self.unchecked_edit()
        single = steer.at_strength(steer.strength[0]) if isinstance(steer.strength, tuple) else steer
        return export_files(single, self.data["modules"][steer.site], self._test_states(single), self.model)

    def _test_states(self, steer: Steer) -> Float[Tensor, "position d"]:
        """Random, so that the export holds nothing of the user's texts."""
        return torch.randn(_TEST_POSITIONS, steer.width, generator=torch.Generator().manual_seed(0))
