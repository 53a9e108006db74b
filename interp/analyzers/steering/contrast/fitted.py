"""Fitted directions: one for each layer, overall and by group."""

from dataclasses import dataclass, replace
from typing import Any, Self

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.contrast.edits import Flatten, Shift
from interp.analyzers.steering.contrast.view import contrast_report
from interp.analyzers.steering.fitted import Levels, Steering
from interp.errors import InterpError, suggest
from interp.report import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedContrast(Steering):
    """`with model.edit(contrast):` adds the direction, and `contrast.using(ablate=True)` removes it."""

    strength: Levels | None = None
    """By default the one chosen on validation data, or 1 for an ablation."""
    layer: int | None = None
    """By default the one chosen on validation data."""
    group: str | int | None = None
    """By default the direction of all pairs together."""
    ablate: bool = False

    def with_strength(self, strength: Any) -> Self:
        """A number, or a list with one for each prompt of a call."""
        return self.turned_to(strength)

    def using(self, *, layer: int | None = None, group: str | None = None, ablate: bool = False) -> Self:
        return replace(self, layer=layer, group=group, ablate=ablate)

    @property
    def vector(self) -> Float[Tensor, "d"]:
        """The mean difference at this layer, in this group."""
        return self.tensors["vectors"][self._index].clone()

    def steer(self) -> Shift:
        site = f"resid_post.{self._index[1]}"
        if not self.ablate:
            return Shift(
                site, strength=self["strength"] if self.strength is None else self.strength, vector=self.vector
            )
        if not self.vector.any():
            raise InterpError(f"The prompts do not differ at {site}, so there is no direction to ablate.")
        strength = 1.0 if self.strength is None else self.strength
        return Flatten(site, strength=strength, vector=self.vector, mean=self.tensors["means"][self._index])

    def findings(self) -> list[Block]:
        return contrast_report(self)

    @property
    def _index(self) -> tuple[int, int]:
        groups, depth = self["groups"], self.tensors["vectors"].shape[1]
        layer, group = self["layer"] if self.layer is None else self.layer, str(self.group)
        if not isinstance(layer, int) or not -depth <= layer < depth:
            raise InterpError(f"There are directions for layers 0 to {depth - 1}, not {layer!r}.")
        if self.group is not None and group not in groups:
            raise InterpError(
                f"There is no group {group!r}.{suggest(group, groups)} Groups: {', '.join(groups) or 'none'}."
            )
        return 0 if self.group is None else 1 + groups.index(group), layer % depth
