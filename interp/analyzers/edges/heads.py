"""A circuit of heads: how one is written, and the edit that replaces every head outside it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.analyzers.edges.graph import EdgeGraph
from interp.analyzers.edges.replacements import ReplacementValues
from interp.engine import Edit, Feed, Model, Site, checked_at, upload
from interp.errors import InterpError

_HEAD = re.compile(r"(?:z\.)?([0-9]+)\.([0-9]+)(?:@(.+))?")


class Head(NamedTuple):
    """A head of a circuit, and the positions at which it is kept."""

    layer: int
    head: int
    at: tuple[int | str, ...] | None = None
    """The positions and spans at which it is kept; None for all."""

    def __str__(self) -> str:
        name = f"{self.layer}.{self.head}"
        return name if self.at is None else ",".join(f"{name}@{place}" for place in self.at)


def parse_heads(given: Iterable[Any] | Mapping[Any, Any]) -> list[Head]:
    """From `["9.9", (9, 6), "5.5@S2"]` or `{"9.9": -1, "5.5": ["S2"]}`. A head named twice is kept at both places."""
    items = given.items() if isinstance(given, Mapping) else ((item, None) for item in given)
    places: dict[tuple[int, int], tuple[int | str, ...] | None] = {}
    for item, at in items:
        layer, head, own = _parse(item)
        at = own if at is None else checked_at(at)
        before = places.get((layer, head), ())
        added = [at] if isinstance(at, int | str) else at
        places[layer, head] = None if before is None or added is None else tuple(dict.fromkeys([*before, *added]))
    return [Head(*head, at) for head, at in places.items()]


def check_heads(model: Model, heads: Iterable[Head]) -> None:
    for head in heads:
        if not (0 <= head.layer < model.n_layers and 0 <= head.head < model.head_count(Site("z", head.layer))):
            raise InterpError(
                f"{model.name} has no head {head.layer}.{head.head}: its layers are 0 to {model.n_layers - 1} "
                f"and its heads 0 to {model.n_heads - 1}."
            )
        model.resolve(f"z.{head.layer}")


def require_heads(model: Model, graph: EdgeGraph) -> None:
    """Refuses a circuit of heads unless every head is a sender."""
    for site in model.resolve("z.*"):
        if str(site) not in graph.sender_sites:
            raise InterpError(
                f"The heads of layer {site.layer} are one node: {model.weights.why_not('z', site.layer)}."
            )


def _parse(item: Any) -> tuple[int, int, int | str | None]:
    if isinstance(item, str) and (match := _HEAD.fullmatch(item.strip())):
        at = int(match[3]) if re.fullmatch(r"-?[0-9]+", match[3] or "") else match[3]
        return int(match[1]), int(match[2]), at
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(n, Integral) for n in item):
        return int(item[0]), int(item[1]), None
    why = " A number cannot tell 10.1 from 10.10." if isinstance(item, float) else ""
    raise InterpError(f"{item!r} is not a head.{why} Write '9.6' or (9, 6), or '9.6@-1' to keep it at one place.")


@dataclass(frozen=True, eq=False, repr=False)
class KeepHeads(Edit):
    """`KeepHeads("z.*", kept, donors)` replaces the output of every other head, and of these at other positions."""

    kept: tuple[Head, ...]
    donors: ReplacementValues
    inverted: bool = False
    """Replace just these instead."""

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self.donors.check(feed, self.tokens)
        keep = torch.zeros(value.shape[:3], dtype=torch.bool)
        for head in (head for head in self.kept if head.layer == site.layer):
            if head.at is None:
                keep[:, :, head.head] = True
                continue
            for row, positions in enumerate(feed.locate(head.at)):
                keep[row, :, head.head] = torch.isin(feed.positions[row], torch.tensor(positions))
        keep ^= self.inverted
        replacement = self.donors.at(str(site), feed.rows[:, None], feed.positions, value)
        return torch.where(upload(keep[..., None], value.device), value, replacement)

    def describe(self) -> dict[str, Any]:
        kept = [*map(str, self.kept)]
        return {"type": "Circuit", "site": self.site, "kept": kept, "tokens": self.tokens, **self.donors.describe()}

    def __repr__(self) -> str:
        return f"Circuit({len(self.kept)} heads)"
