"""The base of the fitted steers' artifacts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.fitting.export import EXPORT_NAMES, export_files
from interp.analyzers.fitting.steer import Steer
from interp.engine import Model


@dataclass(frozen=True, kw_only=True)
class SteerFindings:
    """What every fitted steer records."""

    modules: dict[str, str]
    """For its export: the path of the module whose output each site is."""


Steered = TypeVar("Steered", bound=SteerFindings)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Adjustable[Steered], ABC):
    """`with model.edit(artifact):` steers."""

    texts: ClassVar[tuple[str, ...]] = ("sample",)
    """Earlier artifacts hold the activations of a text, from which it can be recovered."""
    export_names: ClassVar[tuple[str, ...]] = EXPORT_NAMES

    @abstractmethod
    def unchecked_edit(self) -> Steer:
        """The edit, with the settings of use applied and no model checked."""

    def edits(self, model: Model) -> Sequence[Any]:
        self.check(model)
        return [self.unchecked_edit().to(model.device)]

    def exports(self) -> dict[str, bytes]:
        steer = self.unchecked_edit()
        return export_files(steer, self.found.modules[str(steer.site)], self._test_states(steer), self.model)

    def _test_states(self, steer: Steer) -> Float[Tensor, "position d"] | None:
        """For the export's test vectors, where random states would miss a part of the formula."""
        return None


def module_paths(model: Model, names: Sequence[str]) -> dict[str, str]:
    """For each site, under its usual name, the path of the module whose output it is."""
    return {str(site): model.module_path(site.name) for site in model.resolve(names)}
