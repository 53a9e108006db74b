"""The base of the fitted steers' artifacts, and the files with which serving code steers without interp."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.steering.steer import Steer
from interp.engine import Model

_TEST_POSITIONS = 16


EXPORT_FORMAT = 1
EXPORT_NAMES = ("export/steer.json", "export/weights.safetensors", "export/test-vectors.safetensors", "export/steer.py")
_CODE = Path(__file__).with_name("plain_torch.py")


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

    def edits(self, model: Model) -> list[Steer]:
        self.check(model)
        return [self.unchecked_edit().to(model.device)]

    def exports(self) -> dict[str, bytes]:
        steer = self.unchecked_edit()
        single = steer.at_strength(steer.strength[0]) if isinstance(steer.strength, tuple) else steer
        return export_files(single, self.found.modules[str(steer.site)], self._test_states(single), self.model)

    def _test_states(self, steer: Steer) -> Float[Tensor, "position d"]:
        """Random, so that the export holds nothing of the user's texts."""
        return torch.randn(_TEST_POSITIONS, steer.width, generator=torch.Generator().manual_seed(0))


def module_paths(model: Model, names: Sequence[str]) -> dict[str, str]:
    """For each site, under its usual name, the path of the module whose output it is."""
    return {str(site): model.module_path(site.name) for site in model.resolve(names)}


def export_files(steer: Steer, module: str, sample: Tensor, model: Mapping[str, Any]) -> dict[str, bytes]:
    """`sample` holds states `[position, d]`, from which interp's own edit makes the test vectors."""
    shared = {field.name for field in fields(Steer)}
    own = {field.name: getattr(steer, field.name) for field in fields(steer) if field.name not in shared}
    weights = {name: value.contiguous().clone() for name, value in own.items() if isinstance(value, Tensor)}
    description = {
        "format": EXPORT_FORMAT,
        "formula": steer.formula,
        "module": module,
        "model": {key: model.get(key) for key in ("name", "revision", "bos")},
        "strength": steer.strength,
        "settings": {name: value for name, value in own.items() if name not in weights},
    }
    hidden = sample[None].float()
    vectors = {"hidden": hidden, "positions": torch.arange(len(sample))[None], "expected": steer.apply(hidden).clone()}
    contents = [
        (json.dumps(description, indent=2) + "\n").encode(),
        safetensors.torch.save(weights),
        safetensors.torch.save(vectors),
        _CODE.read_bytes(),
    ]
    return dict(zip(EXPORT_NAMES, contents, strict=True))
