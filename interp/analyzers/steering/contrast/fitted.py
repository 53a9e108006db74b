"""Fitted directions, and the edits that add or remove one from the prompt's last token onward, where it was read."""

from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.adjustable import Levels
from interp.analyzers.steering.contrast.findings import ContrastFindings
from interp.analyzers.steering.contrast.view import contrast_report
from interp.analyzers.steering.fitted import Steering
from interp.analyzers.steering.steer import Hidden, Steer, Strength
from interp.engine import Feed, upcast
from interp.errors import InterpError, suggest
from interp.report import Block


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Shift(Steer):
    """`h + strength * vector`."""

    vector: Float[Tensor, "d"]

    formula: ClassVar[str] = "shift"

    @property
    def width(self) -> int:
        return len(self.vector)

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        # Position 0 is an outlier that attention rests on, and is left alone even if it ends the prompt.
        onward = feed.positions >= (feed.prompt_lengths[:, None] - 1).clamp(min=1)
        return (h + strength * onward.to(h)[..., None] * self._step(h)).to(hidden.dtype)

    def _step(self, h: Hidden) -> Tensor:
        return self.vector.to(h)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Flatten(Shift):
    """At strength 1, sets the component along the vector to that of the `mean` activation."""

    mean: Float[Tensor, "d"]

    formula: ClassVar[str] = "flatten"

    def _step(self, h: Hidden) -> Tensor:
        unit = self.vector.to(h) / self.vector.to(h).norm()
        return -((h - self.mean.to(h)) @ unit)[..., None] * unit


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedContrast(Steering[ContrastFindings]):
    """`with model.edit(contrast):` adds the direction, and `contrast.using(ablate=True)` removes it."""

    strength: Levels | None = None
    """By default the one chosen on validation data, or 1 for an ablation."""
    layer: int | None = None
    """By default the one chosen on validation data."""
    level: str | int | None = None
    """By default the direction of all pairs together."""
    ablate: bool = False

    @property
    def site(self) -> str:
        return f"resid_post.{self._index[1]}"

    @property
    def vector(self) -> Float[Tensor, "d"]:
        """The mean difference at this layer, for this level."""
        return self.tensors["vectors"][self._index].clone()

    def unchecked_edit(self) -> Shift:
        site = self.site
        if not self.ablate:
            return Shift(
                site,
                strength=self.found.metrics.strength if self.strength is None else self.strength,
                vector=self.vector,
            )
        if not self.vector.any():
            raise InterpError(f"The prompts do not differ at {site}, so there is no direction to ablate.")
        strength = 1.0 if self.strength is None else self.strength
        return Flatten(site, strength=strength, vector=self.vector, mean=self.tensors["means"][self._index])

    def findings(self) -> list[Block]:
        return contrast_report(self)

    @property
    def _index(self) -> tuple[int, int]:
        levels, depth = self.found.levels, self.tensors["vectors"].shape[1]
        layer, level = self.found.metrics.layer if self.layer is None else self.layer, str(self.level)
        if not isinstance(layer, int) or not -depth <= layer < depth:
            raise InterpError(f"There are directions for layers 0 to {depth - 1}, not {layer!r}.")
        if self.level is not None and level not in levels:
            raise InterpError(
                f"There is no level {level!r}.{suggest(level, levels)} Levels: {', '.join(levels) or 'none'}."
            )
        return 0 if self.level is None else 1 + levels.index(level), layer % depth
