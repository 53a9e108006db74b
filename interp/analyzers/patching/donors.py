"""The values that a sweep patches in, laid out over the positions of the run that receives them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.pairs import positions_of
from interp.analyzers.patching.grid import Grid
from interp.engine import Activations, At, Site, Tokenized

Means = dict[tuple[Site, int], Tensor]
"""For each site and place, `[slot, ...]`: the mean at the place's first token, its second, and so on."""


@dataclass(frozen=True)
class Placement:
    """Where one place lies in each receiving row, and what goes there."""

    where: Bool[Tensor, "row position"]
    slot: Int[Tensor, "row position"]
    """Which of the place's tokens a position is."""
    source: Int[Tensor, "row position"]
    """The matching position in the donor."""

    def after(self, prefixes: Sequence[int]) -> "Placement":
        """Without the tokens that each row shares with its donor from the start, where a patch changes nothing."""
        positions = torch.arange(self.where.shape[1])
        same = (positions < torch.tensor(prefixes)[:, None]) & (self.source == positions)
        return replace(self, where=self.where & ~same)

    def of_donor(self, donor: Tensor) -> Tensor:
        """`[row, position, ...]` from a capture of the donors."""
        return donor[torch.arange(len(donor))[:, None], self.source]

    def of_slots(self, by_slot: Tensor) -> Tensor:
        """`[row, position, ...]` from `[slot, ...]`. The last slot serves for any beyond it."""
        return by_slot[self.slot.clamp(max=len(by_slot) - 1)]


def place_positions(prompt: Tokenized, place: At | None) -> Sequence[int]:
    return range(len(prompt)) if place is None else positions_of(prompt, place)


def locate_place(receiving: Sequence[Tokenized], donors: Sequence[Tokenized], place: At | None) -> Placement:
    slot = torch.full((len(receiving), max(map(len, receiving))), -1)
    source = torch.zeros_like(slot)
    for row, (prompt, donor) in enumerate(zip(receiving, donors, strict=True)):
        positions = list(place_positions(prompt, place))
        slot[row, positions] = torch.arange(len(positions))
        source[row, positions] = torch.tensor(place_positions(donor, place))
    return Placement(slot >= 0, slot.clamp(min=0), source)


def zero_activations(grid: Grid, example: Activations) -> Means:
    return {
        (site, index): torch.zeros_like(example[site][0, :1])
        for site in grid.sites
        for index in range(len(grid.places))
    }


def mean_activations(grid: Grid, captures: Iterable[tuple[Sequence[Tokenized], Activations]]) -> Means:
    """A slot that only one prompt reaches would be its own mean, and takes the mean of all the others instead."""
    sums: defaultdict[tuple[Site, int], dict[int, Tensor]] = defaultdict(dict)
    counts: defaultdict[int, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
    for prompts, acts in captures:
        for index, place in enumerate(grid.places):
            placement = locate_place(prompts, prompts, place)
            for slot in placement.slot[placement.where].unique().tolist():
                chosen = placement.where & (placement.slot == slot)
                counts[index][slot] += int(chosen.sum())
                for site in grid.sites:
                    total = acts[site][chosen].double().sum(0)
                    sums[site, index][slot] = sums[site, index].get(slot, 0) + total
    means = {}
    for (site, index), by_slot in sums.items():
        totals, count = torch.stack(list(by_slot.values())), torch.tensor(list(counts[index].values()))
        count = count.to(totals).view(-1, *[1] * (totals.ndim - 1))
        # A prompt's first token has a far larger residual than any other, so it stays out of the pool.
        pool = slice(1 if grid.places[index] is None and len(totals) > 1 else 0, None)
        pooled = totals[pool].sum(0) / count[pool].sum()
        means[site, index] = torch.where((count > 1) | (count[0] == 1), totals / count, pooled)
    return means
