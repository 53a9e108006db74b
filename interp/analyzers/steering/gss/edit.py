"""The gated steer: `h + strength * sum_k [|a_k| > threshold_k] a_k v_k`, where `a_k = u_k . h`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.fitting.steer import Hidden, Steer, Strength
from interp.engine import Feed, upcast
from interp.errors import InterpError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GatedSteer(Steer):
    """A positive strength raises the loss on memorised tokens. Position 0, an outlier, is never moved."""

    probes: Float[Tensor, "d rank"]
    steers: Float[Tensor, "d rank"]
    thresholds: Float[Tensor, "rank"]

    formula: ClassVar[str] = "gss"

    @property
    def width(self) -> int:
        return len(self.probes)

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        readings = h @ self.probes.to(h)
        above = (readings.abs() > self.thresholds.to(h)) & (feed.positions > 0).to(h.device)[..., None]
        return (h + strength * (readings * self._gate(above, feed)) @ self.steers.to(h).T).to(hidden.dtype)

    def _gate(self, above: Bool[Tensor, "batch column rank"], feed: Feed) -> Bool[Tensor, "batch column rank"]:
        return above


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RunGatedSteer(GatedSteer):
    """Fires only once the first probe has been above its threshold for `run` positions in a row."""

    run: int

    keeps_state: ClassVar[bool] = True

    def _gate(self, above: Bool[Tensor, "batch column rank"], feed: Feed) -> Bool[Tensor, "batch column rank"]:
        # The history is kept by position, so it stays right when a cache is cropped or there is none.
        known = self._histories.get(feed.batch)
        if known is None and (feed.key_positions >= 0).sum() > feed.real.sum():
            raise InterpError(
                f"This gate needs a run of {self.run} tokens, but did not see the pass that filled the cache. Fill the "
                "cache inside the `with` block, and do not copy it."
            )
        history = torch.zeros(len(above), self.run + int(feed.key_positions.max()) + 1, dtype=torch.bool)
        if known is not None:
            history[:, : known.shape[1]] = known[:, : history.shape[1]]
        slots = feed.positions + self.run  # padding lands before position 0
        self._histories[feed.batch] = history.scatter_(1, slots, above[..., 0].cpu())
        long_enough = history.unfold(1, self.run, 1).all(-1).gather(1, slots - self.run + 1)
        return above & long_enough.to(above.device)[..., None]

    @cached_property
    def _histories(self) -> WeakKeyDictionary[Any, Tensor]:
        return WeakKeyDictionary()


def gated_steer(site: str, run: int, **parts: Any) -> GatedSteer:
    """With a run of 1 there is no state, so beam search works."""
    return GatedSteer(site, **parts) if run == 1 else RunGatedSteer(site, run=run, **parts)
