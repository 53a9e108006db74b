"""The cells of a sweep, each a sender at a place, and where a place lies in the receiving and the donor prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.counterfactual.pairs import Pair, positions_of
from interp.analyzers.counterfactual.templates import moved_role
from interp.analyzers.counterfactual.units import UnitReader
from interp.engine import NUMBERED, PER_NEURON, At, Model, Site, Tokenized, pick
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
        """This cell's head, neuron or feature of the site's activations."""
        return (
            activations if self.head is None else activations.select(-2 if self.site.has_head_axis else -1, self.head)
        )


@dataclass(frozen=True)
class Grid:
    """The sites, heads and places that a sweep covers."""

    sites: list[Site]
    heads: list[int] | None
    """Or experts, neurons or features."""
    listed: list[Site] | None = None
    """The senders, where they were named one by one and so form no grid of layers and heads."""
    places: list[At | None] = field(default_factory=lambda: [None])
    place_axis: str | None = None
    place_labels: list[str] = field(default_factory=lambda: [""])

    @property
    def labels(self) -> dict[str, list[Any]]:
        """Each axis of the result, with its entries."""
        first, labels = self.sites[0], dict[str, list[Any]]()
        if first.layer is None or self.listed:
            labels["site"] = [*map(str, self.listed or self.sites)]
        else:
            labels["layer"] = [site.layer for site in self.sites]
        labels |= {} if self.heads is None else {first.unit: self.heads}
        return labels | ({} if self.place_axis is None else {self.place_axis: self.place_labels})

    @property
    def kind(self) -> str:
        return self.sites[0].kind if len({site.kind for site in self.sites}) == 1 else "site"

    def __len__(self) -> int:
        return len(self.listed or self.sites) * len(self.heads or [0]) * len(self.places)

    def cell(self, index: int) -> Cell:
        """Counted as in the flattened result."""
        sender, place = divmod(index, len(self.places))
        if self.listed:
            return Cell(self.listed[sender].whole, self.listed[sender].head, place)
        site, head = divmod(sender, len(self.heads or [0]))
        return Cell(self.sites[site], self.heads[head] if self.heads else None, place)

    @property
    def cells(self) -> list[Cell]:
        return [*map(self.cell, range(len(self)))]

    def split(self, by: str, places: Sequence[Any], labels: Sequence[str] | None = None) -> "Grid":
        """With each of these places patched by itself."""
        return replace(self, places=list(places), place_axis=by, place_labels=list(labels or map(str, places)))


def find_senders(reader: UnitReader, names: str | Sequence[str] | None, by_neuron: bool = False) -> Grid:
    """The senders that these names mean. A layer's neurons are patched together, unless the name ends in a `*` for
    them, as `mlp_post.9.*` does, or `by_neuron`."""
    listed = [names] if isinstance(names, str) else list(names or ())
    grids = [_senders(reader, name, by_neuron) for name in listed]
    if len(grids) == 1:
        return grids[0]
    senders = list(dict.fromkeys(cell.sender for grid in grids for cell in grid.cells))
    return Grid(list(dict.fromkeys(sender.whole for sender in senders)), None, senders)


def _senders(reader: UnitReader, name: str, by_neuron: bool) -> Grid:
    model = reader.model
    numbered = name in NUMBERED and (model.layers_with(name) or model.layers_with("resid_post"))
    sites = reader.resolve(f"{name}.*" if numbered else name)
    first = sites[0]
    if first.head is not None:
        return Grid([site.whole for site in sites], [first.head])
    neurons = first.kind in PER_NEURON and (by_neuron or name.split(".")[2:] == ["*"])
    if not (first.has_head_axis or neurons or first.unit == "feature"):
        return Grid(sites, None)
    if len(counts := {reader.count(site) for site in sites}) > 1:
        raise InterpError(
            f"The layers of {model.name} differ in their number of {name!r} {first.unit}s. Sweep one, '{first}'."
        )
    return Grid(sites, list(range(counts.pop())))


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


def with_places(model: Model, grid: Grid, pairs: Sequence[Pair], at: At | None, by: str | None) -> Grid:
    if by is None:
        return replace(grid, places=[at])
    if at is not None:
        places: list[Any] = [at] if isinstance(at, int | str) else list(at)
        check_roles(pairs, places)
        return grid.split(by, places)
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
    return grid.split(by, range(lengths[0]), labels)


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
