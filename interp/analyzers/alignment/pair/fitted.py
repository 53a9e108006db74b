"""A fitted map, which carries vectors from one model's space to the other's."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.pair.view import AlignmentFindings, alignment_report
from interp.analyzers.alignment.reading.features import vectors_for
from interp.analyzers.alignment.whitening import Whitening
from interp.analyzers.base.artifact import Artifact
from interp.engine import Fingerprint, Model
from interp.errors import InterpError
from interp.report import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedAlignment(Artifact[AlignmentFindings]):
    """`alignment.carry(direction)` is the target's counterpart of a direction at the source's site."""

    def carry(self, vectors: Any, *, point: bool = False, reverse: bool = False) -> Float[Tensor, "... d_target"]:
        """`[..., d]`, or a fitted `contrast`, in the other model's space; `reverse` goes from target to source.

        A vector is a direction, such as a difference of activations, and no mean is added. With `point` it is an
        activation, which is centred on one side and gets the other's mean. What lies outside the map's principal
        components is lost: see `kept`.
        """
        start, end = self.whitenings(reverse)
        given, rotation = self.vectors(vectors, reverse), self.tensors["rotation"]
        carried = end.out_of(start.into(given, point) @ (rotation.T if reverse else rotation), point)
        return carried.to(vectors.device if isinstance(vectors, Tensor) else "cpu", given.dtype)

    def kept(self, vectors: Any, *, reverse: bool = False) -> Float[Tensor, "..."]:
        """The share of each direction's squared length that lies in the components which the map carries."""
        given, basis = self.vectors(vectors, reverse).double(), self.whitenings(reverse)[0].basis
        return (given @ basis).square().sum(-1) / given.square().sum(-1).clamp_min(torch.finfo(torch.float64).tiny)

    def check_target(self, model: Model) -> None:
        """As `check` does for the source."""
        target = self.found.target
        if difference := self._difference(target.fingerprint, model):
            raise InterpError(
                f"This alignment leads to {target.name}, and {model.name} is another model: "
                f"{difference.rstrip('.')}. Fit one with this model as its `target`."
            )

    def whitenings(self, reverse: bool = False) -> tuple[Whitening, Whitening]:
        source, target = Whitening.stored(self.tensors, "source"), Whitening.stored(self.tensors, "target")
        return (target, source) if reverse else (source, target)

    def vectors(self, given: Any, reverse: bool = False) -> Tensor:
        """What is to be carried, checked against the space that it starts in."""
        side = self.found.target if reverse else self.found.source
        if isinstance(given, Artifact):
            given = self._direction_of(given, side.site, self.found.target.fingerprint if reverse else self.fingerprint)
        return vectors_for(given, len(self.whitenings(reverse)[0].mean), side)

    def findings(self) -> list[Block]:
        return alignment_report(self)

    def _difference(self, fingerprint: dict[str, Any] | None, other: Model | Fingerprint) -> str | None:
        return Fingerprint.from_dict(fingerprint).difference(other) if self.check_model and fingerprint else None

    def _direction_of(self, fitted: Any, site: str, fingerprint: dict[str, Any] | None) -> Tensor:
        """A `contrast` has a direction at every layer. Unless the user chose one, the map's own is taken."""
        if not hasattr(fitted, "vector"):
            raise InterpError(f"A fitted {fitted.analyzer!r} has no one direction. Give a 'contrast', or a vector.")
        known = fitted.check_model and fitted.fingerprint
        if known and (difference := self._difference(fingerprint, Fingerprint.from_dict(fitted.fingerprint))):
            raise InterpError(
                f"This direction was found in {fitted.model.get('name')}, and the map starts in another model: "
                f"{difference.rstrip('.')}."
            )
        kind, _, layer = site.partition(".")
        if kind == "resid_post" and hasattr(fitted, "layer") and fitted.layer is None:
            fitted = fitted.using(layer=int(layer))
        if (own := fitted.site) != site:
            raise InterpError(f"This direction is at '{own}', and the map starts at '{site}'. Fit the map at '{own}'.")
        return fitted.vector
