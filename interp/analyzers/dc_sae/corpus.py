"""One site of a store, read a window at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.data import Data
from interp.analyzers.dc_sae.catalogue import LABELS, Rendition
from interp.engine import family
from interp.errors import InterpError
from interp.inputs import Row
from interp.store import Store

_SCALING_WINDOWS = 1024


@dataclass(frozen=True)
class StoredWindows:
    """One site of a store, read a window at a time."""

    store: Store
    site: str
    skip: int
    """How many of each window's first positions are left out."""

    @classmethod
    def of(cls, store: Store, site: str | None, skip: int | None) -> "StoredWindows":
        if site is None and len(store.sites) > 1:
            raise InterpError(f"This store has several sites. Choose one of {', '.join(store.sites)} with `site`.")
        name = store.site_name(site or store.sites[0])
        if store.modality == "image":
            raise InterpError("A DC-SAE is fitted on text or audio, and this store holds images.")
        if store.at is not None or not store.manifest.sites[name].positions:
            raise InterpError(
                f"A DC-SAE reads a vector at every position, which this store lacks for '{name}'. Capture without "
                "`at` or `pool`, at a site such as resid_post.3."
            )
        known = store.model.get("family")
        starts_apart = store.modality == "text" or (known is not None and family(known).modality == "codes")
        return cls(store, name, int(starts_apart) if skip is None else skip)

    @property
    def d(self) -> int:
        """Heads are side by side."""
        return math.prod(self.store.manifest.sites[self.site].shape)

    def read(self, row: int) -> Float[Tensor, "position d"]:
        return self.store[row][self.site][self.skip :].flatten(1).float()

    def labelled(self, data: Data, too_short: list[int]) -> Iterator[tuple[int, Row]]:
        """The rows that have a position left. The numbers of the others are added to `too_short`."""
        text = self.store.modality == "text"
        for number, row in enumerate(data.rows(LABELS)):
            if not self.skip or (len(self.store.token_ids(number)) > self.skip if text else len(self.read(number))):
                yield number, row
            else:
                too_short.append(number)
        if len(too_short) == len(self.store):
            raise InterpError(f"No row is longer than the {self.skip} first positions that `skip` leaves out.")

    def scaling(self, renditions: Sequence[Rendition]) -> tuple[Tensor, float]:
        """The mean, and the mean distance from it, over evenly spaced windows."""
        every = [window.row for one in renditions for window in one.windows]
        rows = [every[int(place)] for place in np.linspace(0, len(every) - 1, min(len(every), _SCALING_WINDOWS))]
        total, count = torch.zeros(self.d, dtype=torch.float64), 0
        for window in map(self.read, rows):
            total, count = total + window.double().sum(0), count + len(window)
        mean = (total / count).float()
        scale = sum(float((window - mean).norm(dim=1).sum()) for window in map(self.read, rows)) / count
        if not scale > 1e-6 * float(mean.norm()):
            raise InterpError(f"'{self.site}' is the same at every position, so there is nothing to learn from it.")
        return mean, scale
