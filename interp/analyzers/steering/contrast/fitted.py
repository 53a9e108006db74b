"""Fitted directions, and the edits that add or remove one from the prompt's last token onward, where it was read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from interp.analyzers.fitting.adjustable import Levels
from interp.analyzers.fitting.export import EXPORT_NAMES, GGUF_NAME
from interp.analyzers.fitting.steer import Hidden, Steer, Strength
from interp.analyzers.steering.contrast.findings import ContrastFindings
from interp.analyzers.steering.contrast.reply_view import ReplyFindings, reply_report
from interp.analyzers.steering.contrast.view import contrast_report
from interp.analyzers.steering.fitted import Steering
from interp.engine import AblateEverywhere, Edit, Feed, Model, upcast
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Capped(Flatten):
    """The same, only where the component is above that of the `mean`."""

    formula: ClassVar[str] = "cap"

    def _step(self, h: Hidden) -> Tensor:
        unit = self.vector.to(h) / self.vector.to(h).norm()
        return -((h - self.mean.to(h)) @ unit).relu()[..., None] * unit


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedContrast(Steering[ContrastFindings | ReplyFindings]):
    """`with model.edit(contrast):` adds the direction, and `contrast.using(ablate=True)` removes it."""

    strength: Levels | None = None
    """By default the one chosen on validation data, or 1 for an ablation."""
    layer: int | Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    """By default the one chosen on validation data. Of several, each acts with its own direction."""
    level: str | int | None = None
    """By default the direction of all pairs together."""
    ablate: bool | Literal["everywhere"] = False
    """Set the component along it to its mean; or project it out of every layer."""
    cap: bool = False
    """Lower that component to its mean, only where it is above."""

    texts: ClassVar[tuple[str, ...]] = ("sample", "samples")
    export_names: ClassVar[tuple[str, ...]] = (*EXPORT_NAMES, GGUF_NAME)

    @property
    def site(self) -> str:
        return f"resid_post.{self._index[1]}"

    @property
    def vector(self) -> Float[Tensor, "d"]:
        """The mean difference at this layer, for this level."""
        return self.tensors["vectors"][self._index].clone()

    def unchecked_edit(self) -> Shift:
        site = self.site
        if not (self.ablate or self.cap):
            strength = self.found.metrics.strength if self.strength is None else self.strength
            return Shift(site, strength=strength, vector=self.vector)
        if self.ablate and self.cap:
            raise InterpError("Set `ablate` or `cap`, not both.")
        if not self.vector.any():
            raise InterpError(f"The prompts do not differ at {site}, so there is no direction to remove.")
        kind, strength = Capped if self.cap else Flatten, 1.0 if self.strength is None else self.strength
        return kind(site, strength=strength, vector=self.vector, mean=self.tensors["means"][self._index])

    def edits(self, model: Model) -> Sequence[Edit]:
        self.check(model)
        if self.ablate != "everywhere":
            return [one.unchecked_edit().to(model.device) for one in self._by_layer]
        if self.strength not in (None, 1) or len(self._by_layer) > 1:
            raise InterpError(
                "ablate='everywhere' removes all of one layer's direction: give no strength, and one layer."
            )
        return AblateEverywhere(self._by_layer[0].unchecked_edit().vector.to(model.device)).edits(model)

    def exports(self) -> dict[str, bytes]:
        """An export holds one steer at one site."""
        one, *more = self._by_layer
        return {} if more or self.ablate == "everywhere" else Steering.exports(one)

    @property
    def _by_layer(self) -> list["FittedContrast"]:
        if not isinstance(self.layer, tuple):
            return [self]
        return list({own._index: own for own in (replace(self, layer=one) for one in self.layer)}.values())

    def findings(self) -> list[Block]:
        if isinstance(self.found, ReplyFindings):
            return reply_report(self.found, self.settings)
        return contrast_report(self.found, self.settings)

    @property
    def _index(self) -> tuple[int, int]:
        levels: list[str] = getattr(self.found, "levels", [])
        depth = self.tensors["vectors"].shape[1]
        layer, level = self.found.metrics.layer if self.layer is None else self.layer, str(self.level)
        if not isinstance(layer, int) or not -depth <= layer < depth:
            raise InterpError(f"There are directions for layers 0 to {depth - 1}, not {layer!r}.")
        if self.level is not None and level not in levels:
            raise InterpError(
                f"There is no level {level!r}.{suggest(level, levels)} Levels: {', '.join(levels) or 'none'}."
            )
        return 0 if self.level is None else 1 + levels.index(level), layer % depth
