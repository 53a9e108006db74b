"""Batches of works x renditions x windows x positions, with each anchor's pivots and second view."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.dc_sae.catalogue import Rendition, RenditionWindow, by_work
from interp.analyzers.dc_sae.losses import Pairs, nearest_pivots
from interp.analyzers.dc_sae.settings import DictionarySettings, View
from interp.errors import InterpError

Read = Callable[[int], Float[Tensor, "position d"]]
Passages = dict[int | None, dict[int, list[RenditionWindow]]]
"""One work's windows, by key and then by rendition."""
_WINDOWS_TO_RANK = 4


class Anchor(NamedTuple):
    work: int
    rendition: int
    key: int
    row: int
    view_row: int


@dataclass(frozen=True)
class ContrastiveBatch:
    """One training step's anchors, with their second views and pivots."""

    anchors: Float[Tensor, "window position d"]
    views: Float[Tensor, "window position d"] | None
    pivots: Pairs
    other_works: Pairs


class BatchSampler:
    """Draws batches from the seed and the step alone, so that a resumed run needs no state of it."""

    def __init__(self, renditions: Sequence[Rendition], read: Read, settings: DictionarySettings, view: View) -> None:
        self._read, self._settings, self.view = read, settings, view
        self._keyed = renditions[0].windows[0].key is not None
        several = not self._keyed and any(len(one.windows) > 1 for one in renditions)
        self._windows = settings.windows or (_WINDOWS_TO_RANK if several else 1)
        works = {work: self._passages(renditions, own) for work, own in by_work(renditions).items()}
        self.unusable = [work for work, passages in works.items() if not self._usable(passages)]
        """The works that this view can make no anchor of."""
        self._works = [passages for passages in works.values() if self._usable(passages)]

    def anchors(self, step: int) -> list[Anchor]:
        random = np.random.default_rng([self._settings.seed, step, 0])
        works = random.choice(len(self._works), min(self._settings.works, len(self._works)), replace=False)
        return [anchor for work in works.tolist() for anchor in self._of_work(work, random)]

    def batch(self, step: int, mean: Tensor, scale: float, views: bool = True) -> ContrastiveBatch:
        """Of `(x - mean) / scale`, on the device of `mean`. The anchors are the same without `views`."""
        chosen = self.anchors(step)
        draws = np.random.default_rng([self._settings.seed, step, 1]).random((len(chosen), 2, self._settings.positions))
        sides: tuple[list[Tensor], list[Tensor]] = [], []
        for anchor, draw in zip(chosen, draws, strict=True):
            window = self._read(anchor.row)
            for side in range(1 + views):
                window = self._read(anchor.view_row) if side and self.view != "resample" else window
                # With `resample`, one side has the even positions and the other the odd.
                stride = 2 if self.view == "resample" and len(window) > 1 else 1
                own = window[(side + step) % stride :: stride]
                sides[side].append(own[_stratified(len(own), draw[side])])
        anchors, *second = ((torch.stack(side).to(mean) - mean) / scale for side in sides if side)
        work, rendition, key = (same[:, None] == same for same in torch.tensor(chosen, device=mean.device).T[:3])
        pivots = work & key & ~rendition
        pivots = pivots if self._keyed else nearest_pivots(anchors.mean(1), pivots, self._settings.pivots)
        return ContrastiveBatch(anchors, second[0] if views else None, pivots, ~work)

    def _of_work(self, work: int, random: np.random.Generator) -> Iterator[Anchor]:
        passages, left = self._works[work], self._windows
        keys = list(passages)
        shuffled = [keys[index] for index in random.permutation(len(keys))]
        for place, key in enumerate(shuffled):
            others = shuffled[place + 1 :] + shuffled[:place] if self._by_two_keys else [key]
            found = next(((other, both) for other in others if len(both := _shared(passages, key, other)) > 1), None)
            if found is None:
                continue
            other, both = found
            for rendition in random.choice(both, min(self._settings.renditions, len(both)), replace=False).tolist():
                own, siblings = passages[key][rendition], passages[other][rendition]
                for index in random.permutation(len(own))[: 1 if self._keyed else self._windows]:
                    view_row = self._view_row(own[index], siblings, random)
                    yield Anchor(work, rendition, key or 0, own[index].row, view_row)
            if not (left := left - 1):
                return

    def _view_row(self, window: RenditionWindow, siblings: list[RenditionWindow], random: np.random.Generator) -> int:
        if self.view == "sibling":
            rows = [sibling.row for sibling in siblings if sibling.row != window.row]
            return rows[random.integers(len(rows))]
        return window.perturbed if self.view == "augment" and window.perturbed is not None else window.row

    @property
    def _by_two_keys(self) -> bool:
        return self.view == "sibling" and self._keyed

    def _passages(self, renditions: Sequence[Rendition], own: list[int]) -> Passages:
        passages: Passages = defaultdict(lambda: defaultdict(list))
        for index in own:
            for window in renditions[index].windows:
                if self.view != "sibling" or len(renditions[index].windows) > 1:
                    passages[window.key][index].append(window)
        return {key: dict(found) for key, found in passages.items() if len(found) > 1}

    def _usable(self, passages: Passages) -> bool:
        if not self._by_two_keys:
            return bool(passages)
        return any(len(_shared(passages, *pair)) > 1 for pair in combinations(passages, 2))


def checked_sampler(renditions: Sequence[Rendition], read: Read, settings: DictionarySettings) -> BatchSampler:
    """With the view that was asked for, or else the first that the data allow of augment, sibling and resample."""
    bare = [one for one in renditions if any(window.perturbed is None for window in one.windows)]
    perturbed = any(window.perturbed is not None for one in renditions for window in one.windows)
    view = settings.view or ("augment" if perturbed else "sibling")
    if view == "augment" and bare:
        raise InterpError(
            f"view=augment needs a perturbed copy of every row, and the rendition {bare[0].name!r:.40} of "
            f"{bare[0].work!r:.40} lacks one. Add rows with the same work, rendition and key in which the column "
            "'perturbed' is true, or set view=resample."
        )
    sampler = BatchSampler(renditions, read, settings, view)
    if sampler.unusable and settings.view is not None:
        raise InterpError(
            f"view=sibling needs two renditions of each work that have two windows each, with the same two keys if "
            f"there are keys, and the work {sampler.unusable[0]!r:.40} has not. Set view=resample."
        )
    return BatchSampler(renditions, read, settings, "resample") if sampler.unusable else sampler


def with_shuffled_works(renditions: Sequence[Rendition], seed: int) -> list[Rendition]:
    order = np.random.default_rng(seed).permutation(len(renditions))
    return [replace(one, work=renditions[other].work) for one, other in zip(renditions, order, strict=True)]


def _shared(passages: Passages, key: int | None, other: int | None) -> list[int]:
    return [rendition for rendition in passages[key] if rendition in passages[other]]


def _stratified(length: int, draws: np.ndarray) -> Tensor:
    """One position from each of as many equal stretches as there are `draws`, which are from 0 to 1."""
    places = (np.arange(len(draws)) + draws) * (length / len(draws))
    return torch.from_numpy(np.minimum(places.astype(np.int64), length - 1))
