"""Several adapters at one site, whose sum stays under a ceiling whatever their controls."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from interp.analyzers.fitting.steer import Hidden, Steer, Strength
from interp.analyzers.steering.dial.fitted import DialSteer, FittedDIAL
from interp.engine import Feed, Model, upcast
from interp.errors import InterpError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SummedSteer(Steer):
    """The adapters all read the same activation, so their order does not matter. `strength` scales their sum."""

    parts: tuple[DialSteer, ...]
    bound: float

    @property
    def width(self) -> int:
        return self.parts[0].width

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        total = torch.stack([part.apply(h, feed) - h for part in self.parts]).sum(0)
        out = (h + (strength * total).clamp(-self.bound, self.bound)).to(hidden.dtype)
        # Rounding the sum can carry it past the bound, and one step back undoes that.
        overshot = (upcast(out) - h).abs() >= self.bound
        return torch.where(overshot, torch.nextafter(out.detach(), hidden.detach()), out)


@dataclass(frozen=True)
class Composition:
    """What `compose` returns: an edit."""

    adapters: tuple[FittedDIAL, ...]
    ceiling: float | None

    @property
    def bound(self) -> float:
        """From the weights alone: no controls change a coordinate of the site by more."""
        return min(self._reach, self.ceiling or math.inf)

    def edits(self, model: Model) -> list[SummedSteer]:
        parts: Any = tuple(edit for adapter in self.adapters for edit in adapter.edits(model))
        return [SummedSteer(parts[0].site, strength=self.bound / self._reach, parts=parts, bound=self.bound)]

    @property
    def _reach(self) -> float:
        """The largest sum, over the adapters, of what one coordinate's gates allow."""
        openings = [
            adapter.found.metrics.scale * adapter.tensors["gate"].double().sigmoid() for adapter in self.adapters
        ]
        return float(torch.stack(openings).sum(0).max())


def compose(*adapters: FittedDIAL, ceiling: float | None = None) -> Composition:
    """`compose(formal.with_control(2), brief.with_control(-1), ceiling=3)` adds adapters that share a site.

    If their gates together could pass the `ceiling`, the sum is scaled down by the one factor that prevents it.
    """
    if not adapters or not all(isinstance(one, FittedDIAL) and one.adapter == "dial" for one in adapters):
        raise InterpError(
            "Only DIAL adapters have a bound, so only they can be put under a ceiling. Give at least one."
        )
    if len(places := {f"{one.found.metrics.site} (width {len(one.tensors['gate'])})" for one in adapters}) > 1:
        raise InterpError(
            f"These adapters are at {' and '.join(sorted(places))}. The layers in between can amplify a change, so a "
            "ceiling holds at one site only. Fit them with the same `site`, or apply them without a ceiling."
        )
    if ceiling is not None and not (isinstance(ceiling, int | float) and ceiling > 0):
        raise InterpError(f"The `ceiling` is a number above 0, not {ceiling!r}.")
    return Composition(adapters, ceiling)
