"""Measures what a steer really changes while a model generates."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.analyzers.fitting.steer import Steer
from interp.engine import Edit, Feed, Site, upcast


class Meter:
    """`model.edit(meter.edits)` applies the steer between two readings of its site."""

    def __init__(self, steer: Steer) -> None:
        self.steer = steer
        self.edits = [_Look(steer.site, self._before), steer, _Look(steer.site, self._after)]
        self.steps: defaultdict[int, dict[int, float]] = defaultdict(dict)
        """By row and position: the change's length, as a share of the activation's."""
        self.largest: defaultdict[int, float] = defaultdict(float)
        """By row: the largest change to any coordinate."""
        self._unsteered = torch.empty(0)

    def _before(self, value: Tensor, feed: Feed) -> None:
        self._unsteered = upcast(value)

    def _after(self, value: Tensor, feed: Feed) -> None:
        change = upcast(value) - self._unsteered
        shares = change.norm(dim=-1) / self._unsteered.norm(dim=-1).clamp(min=1e-20)
        rows = feed.rows[:, None].expand_as(feed.positions)
        figures = (tensor.cpu()[feed.real].tolist() for tensor in (rows, feed.positions, shares, change.abs().amax(-1)))
        for row, position, share, largest in zip(*figures, strict=True):
            self.steps[row][position] = share
            self.largest[row] = max(self.largest[row], largest)


@dataclass(frozen=True, eq=False, repr=False)
class _Look(Edit):
    see: Callable[[Tensor, Feed], None]

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self.see(value, feed)
        return value
