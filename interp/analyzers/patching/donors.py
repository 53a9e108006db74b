"""The values that a sweep patches in, laid out over the positions of the run that receives them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.counterfactual.pairs import positions_of
from interp.engine import At, Tokenized


@dataclass(frozen=True)
class Placement:
    """Where one place lies in each receiving row, and what goes there."""

    where: Bool[Tensor, "row position"]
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


def place_positions(prompt: Tokenized, place: At | None) -> Sequence[int]:
    return range(len(prompt)) if place is None else positions_of(prompt, place)


def locate_place(receiving: Sequence[Tokenized], donors: Sequence[Tokenized], place: At | None) -> Placement:
    where = torch.zeros(len(receiving), max(map(len, receiving)), dtype=torch.bool)
    source = torch.zeros_like(where, dtype=torch.long)
    for row, (prompt, donor) in enumerate(zip(receiving, donors, strict=True)):
        positions = list(place_positions(prompt, place))
        where[row, positions] = True
        source[row, positions] = torch.tensor(place_positions(donor, place))
    return Placement(where, source)
