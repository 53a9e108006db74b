"""Adding a direction, and removing it. Both act from the prompt's last token onward, where it was read."""

from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.steer import Hidden, Steer, Strength
from interp.engine import Feed, upcast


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
