"""Rotations into a common space, which carry vectors between any two of its models and divide them into parts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.joint.view import JointFindings, joint_report
from interp.analyzers.alignment.reading.features import vectors_for
from interp.analyzers.alignment.whitening import Whitening
from interp.analyzers.base.artifact import Artifact
from interp.errors import InterpError
from interp.report import Block


class Parts(NamedTuple):
    """Vectors divided into the part that the models share and the part that is private."""

    shared: Tensor
    private: Tensor


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedJoint(Artifact[JointFindings]):
    """`joint.carry(direction, 0, 2)` and `joint.parts(features, 1)`. Models count from 0, and the targets from 1."""

    def common(self, vectors: Any, model: int = 0, *, point: bool = False) -> Float[Tensor, "... rank"]:
        """In the common space, whose axes run from the most shared to the most private."""
        whitening = self._whitening(model)
        given = vectors_for(vectors, len(whitening.mean), self.found.models[model])
        return whitening.into(given, point) @ self.tensors["rotations"][model]

    def carry(self, vectors: Any, source: int, target: int, *, point: bool = False) -> Float[Tensor, "... d"]:
        """As directions, with no mean added, unless they are said to be points."""
        return self._own(self.common(vectors, source, point=point), target, slice(None), point)

    def parts(self, vectors: Any, model: int = 0, *, point: bool = False) -> Parts:
        """Their shared and their private part, in the model's own space. For points, each has the mean added."""
        common, part = self.common(vectors, model, point=point), self.found.metrics.part
        return Parts(*(self._own(common, model, axes, point) for axes in (slice(part), slice(-part, None))))

    def findings(self) -> list[Block]:
        return joint_report(self.found)

    def _own(self, common: Tensor, model: int, axes: slice, point: bool) -> Tensor:
        whitening = self._whitening(model)
        return whitening.out_of(common[..., axes] @ self.tensors["rotations"][model][:, axes].T, point).float()

    def _whitening(self, model: int) -> Whitening:
        if type(model) is not int or not 0 <= model < len(self.found.models):
            raise InterpError(
                f"The models are numbered 0 to {len(self.found.models) - 1}, and {model!r:.60} is not one."
            )
        return Whitening.stored(self.tensors, str(model))
