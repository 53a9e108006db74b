"""The cells of a sweep, each a sender at a place, and where a place lies in the receiving and the donor prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.counterfactual.pairs import Pair, positions_of
from interp.analyzers.counterfactual.templates import moved_role
from interp.engine import NUMBERED, At, Model, Site, Tokenized, pick
from interp.errors import InterpError


@dataclass(frozen=True)
class Cell:
    """One patch of a sweep: a site, perhaps a head, and a place."""

    site: Site
    """With all its heads."""
    head: int | None
    place: int
    """An index into the grid's `places`."""

    @property
    def sender(self) -> Site:
        return self.site if self.head is None else replace(self.site, head=self.head)

    def own(self, activations: Tensor) -> Tensor:
        """This cell's head of the site's activations."""
        return activations if self.head is None else activations[..., self.head, :]


@dataclass(frozen=True)
class Grid:
    """The sites, heads and places that a sweep covers."""

    sites: list[Site]
    heads: list[int] | None
    places: list[At | None]
    place_axis: str | None
    place_labels: list[str]

    @property
    def labels(self) -> dict[str, list[Any]]:
        """Each axis of the result, with its entries."""
        layered = self.sites[0].layer is not None
        labels: dict[str, list[Any]] = (
            {"layer": [s.layer for s in self.sites]} if layered else {"site": [*map(str, self.sites)]}
        )
        labels |= {} if self.heads is None else {"expert" if self.sites[0].kind == "expert_out" else "head": self.heads}
        return labels | ({} if self.place_axis is None else {self.place_axis: self.place_labels})

    @property
    def cells(self) -> list[Cell]:
        """In the order of the flattened result."""
        heads: Sequence[int | None] = self.heads or [None]
        return [Cell(site, head, place) for site in self.sites for head in heads for place in range(len(self.places))]


def find_senders(model: Model, name: str) -> tuple[list[Site], list[int] | None]:
    """The sites that `name` means, without heads, and the heads to go through."""
    numbered = name in NUMBERED and (model.layers_with(name) or model.layers_with("resid_post"))
    sites = model.resolve(f"{name}.*" if numbered else name)
    first = sites[0]
    if first.head is not None:
        return [replace(site, head=None) for site in sites], [first.head]
    if first.has_head_axis:
        if len(counts := {model.head_count(site) for site in sites}) > 1:
            raise InterpError(
                f"The layers of {model.name} differ in their number of {name!r} heads. Sweep one, '{first}'."
            )
        return sites, list(range(counts.pop()))
    return sites, None


def span_names(prompts: Sequence[Any]) -> list[int | str]:
    """The spans that `by="span"` goes through, in the order of the first prompt that has any."""
    spans = next((prompt.spans for prompt in prompts if prompt.spans), None)
    if not spans:
        raise InterpError("by='span' needs prompts with named spans; see `Prompt(..., spans=...)`.")
    return sorted(spans, key=spans.get)


def check_roles(pairs: Sequence[Pair], places: Sequence[int | str] | None = None) -> None:
    """Refuse to average these places, or every position, over prompts that have different roles there."""
    numbered = None if places is None else [place for place in places if isinstance(place, int) and place != -1]
    if moved := moved_role(pairs, numbered):
        raise InterpError(
            f"These prompts do not line up: {moved}, so one position would mix several roles. Name the roles as "
            "spans and use by='span', or give the prompts of one template."
        )


def make_grid(model: Model, name: str, pairs: Sequence[Pair], at: At | None, by: str | None) -> Grid:
    sites, heads = find_senders(model, name)
    if by is None:
        return Grid(sites, heads, [at], None, [""])
    if at is not None:
        places: list[Any] = [at] if isinstance(at, int | str) else list(at)
        check_roles(pairs, places)
        return Grid(sites, heads, places, by, list(map(str, places)))
    lengths = sorted({len(pair.clean) for pair in pairs})
    if len(lengths) > 1:
        raise InterpError(
            f"by='position' needs prompts of one length, but these have {lengths[0]} to {lengths[-1]} tokens, so a "
            "position would mix different words. Name the roles as spans, and use by='span'."
        )
    check_roles(pairs)
    tokens = model.vocabulary.tokens(pairs[0].clean.ids)
    shared = [len(set(ids)) == 1 for ids in zip(*(pair.clean.ids for pair in pairs), strict=True)]
    labels = [f"{token.strip() if shared[i] else '…'}[{i}]" for i, token in enumerate(tokens)]
    return Grid(sites, heads, list(range(lengths[0])), by, labels)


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
        return pick(donor, torch.arange(len(donor))[:, None], self.source)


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
