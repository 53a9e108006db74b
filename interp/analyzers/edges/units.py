"""A circuit of heads, MLPs, neurons or features: how one is written, and the edit that replaces all others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.graph import EdgeGraph
from interp.analyzers.edges.replacements import ReplacementValues
from interp.analyzers.edges.routing import Tokens
from interp.engine import Edit, Feed, Model, Site, checked_at, upload
from interp.errors import InterpError

KINDS = {"z": "head", "mlp_out": "MLP", "mlp_post": "neuron", "feature": "feature"}
"""The kinds of site that a circuit is made of, and what one unit of each is called."""
_NAMES = {
    "z": r"(?:z\.)?([0-9]+)\.([0-9]+)",
    "mlp_out": r"mlp(?:_out)?\.([0-9]+)()",
    "mlp_post": r"mlp_post\.([0-9]+)\.([0-9]+)",
    "feature": r"feature\.()([0-9]+)",
}
Places = tuple[int | str, ...] | None


class Unit(NamedTuple):
    """A member of a circuit. An MLP has no `number`, and a feature no `layer`."""

    layer: int | None
    number: int | None
    at: Places = None
    """The positions and spans at which it is kept; None for all."""
    kind: str = "z"

    @property
    def site(self) -> Site:
        return Site(self.kind, self.layer, self.number)

    def __str__(self) -> str:
        name = str(self.site).removeprefix("z.")
        return name if self.at is None else ",".join(f"{name}@{place}" for place in self.at)


def parse_units(given: Iterable[Any] | Mapping[Any, Any]) -> list[Unit]:
    """From `["9.9", (9, 6), "5.5@S2", "mlp_out.0"]` or `{"9.9": -1}`. One named twice is kept at both places."""
    items = given.items() if isinstance(given, Mapping) else ((item, None) for item in given)
    places: dict[Unit, Places] = {}
    for item, at in items:
        unit, own = _parse(item)
        at = own if at is None else checked_at(at)
        before = places.get(unit, ())
        added = [at] if isinstance(at, int | str) else at
        places[unit] = None if before is None or added is None else tuple(dict.fromkeys([*before, *added]))
    return [unit._replace(at=at) for unit, at in places.items()]


def checked_units(reader: UnitReader, units: Sequence[Unit]) -> list[Unit]:
    """Refuses any that the model lacks. Beside neurons, an MLP stands for all of its own."""
    model, found = reader.model, []
    by_neuron = any(unit.kind == "mlp_post" for unit in units)
    for unit in units:
        if unit.kind == "z" and not (
            0 <= (unit.layer or 0) < model.n_layers and 0 <= (unit.number or 0) < model.head_count(unit.site.whole)
        ):
            raise InterpError(
                f"{model.name} has no head {unit.layer}.{unit.number}: its layers are 0 to {model.n_layers - 1} "
                f"and its heads 0 to {model.n_heads - 1}."
            )
        if unit.kind == "feature":
            reader.features.checked_features(unit.number or 0)
        else:
            model.resolve(str(unit.site))
        if by_neuron and unit.kind == "mlp_out":
            (neurons,) = model.resolve(f"mlp_post.{unit.layer}")
            found += [Unit(unit.layer, number, unit.at, "mlp_post") for number in range(reader.count(neurons))]
        else:
            found.append(unit)
    return list(dict.fromkeys(found))


def all_units(reader: UnitReader, kind: str) -> list[Unit]:
    """In the order of a sweep over this kind."""
    sites = [Site(kind)] if kind == "feature" else reader.model.resolve(f"{kind}.*")
    if kind == "mlp_out":
        return [Unit(site.layer, None, None, kind) for site in sites]
    return [Unit(site.layer, number, None, kind) for site in sites for number in range(reader.count(site))]


def sites_of(kinds: Iterable[str]) -> list[str]:
    return [kind if kind == "feature" else f"{kind}.*" for kind in kinds]


def require_heads(model: Model, graph: EdgeGraph) -> None:
    """Refuses a circuit of heads unless every head is a sender."""
    for site in model.resolve("z.*"):
        if str(site) not in graph.sender_sites:
            raise InterpError(
                f"The heads of layer {site.layer} are one node: {model.weights.why_not('z', site.layer)}."
            )


def keeping(
    reader: UnitReader,
    kinds: Sequence[str],
    units: Sequence[Unit],
    donors: ReplacementValues,
    inverted: bool = False,
    tokens: Tokens = "all",
) -> list[Any]:
    """The edits that replace every other unit of these kinds or, `inverted`, just these."""
    edits: list[Any] = []
    for kind, site in zip(kinds, sites_of(kinds), strict=True):
        edit = KeepUnits(site, tuple(unit for unit in units if unit.kind == kind), donors, inverted, tokens=tokens)
        edits.append(reader.features.through(edit) if kind == "feature" else edit)
    return edits


def _parse(item: Any) -> tuple[Unit, int | str | None]:
    for kind, pattern in _NAMES.items() if isinstance(item, str) else ():
        if match := re.fullmatch(f"{pattern}(?:@(.+))?", item.strip()):
            layer, number = (int(part) if part else None for part in match.group(1, 2))
            place = int(match[3]) if re.fullmatch(r"-?[0-9]+", match[3] or "") else match[3]
            return Unit(layer, number, None, kind), place
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(n, Integral) for n in item):
        return Unit(int(item[0]), int(item[1])), None
    why = " A number cannot tell 10.1 from 10.10." if isinstance(item, float) else ""
    raise InterpError(
        f"{item!r} is not a head.{why} Write '9.6' or (9, 6), or '9.6@-1' to keep it at one place. An MLP is "
        "'mlp_out.9', a neuron 'mlp_post.9.100', and a feature 'feature.123'."
    )


@dataclass(frozen=True, eq=False, repr=False)
class KeepUnits(Edit):
    """`KeepUnits("z.*", kept, donors)` replaces the output of every other unit, and of these at other positions."""

    kept: tuple[Unit, ...]
    donors: ReplacementValues
    inverted: bool = False
    """Replace just these instead."""

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self.donors.check(feed, self.tokens)
        keep = torch.zeros(*value.shape[:2], 1 if site.kind == "mlp_out" else value.shape[2], dtype=torch.bool)
        for at, numbers in self._by_layer.get(site.layer, {}).items():
            if at is None:
                keep[:, :, numbers] = True
                continue
            for row, positions in enumerate(feed.locate(at)):
                keep[row, :, numbers] |= torch.isin(feed.positions[row], torch.tensor(positions))[:, None]
        keep ^= self.inverted
        replacement = self.donors.at(str(site), feed.rows[:, None], feed.positions, value)
        return torch.where(upload(keep.view(*keep.shape, *[1] * (value.ndim - 3)), value.device), value, replacement)

    @cached_property
    def _by_layer(self) -> dict[int | None, dict[Places, list[int]]]:
        found: defaultdict[int | None, dict[Places, list[int]]] = defaultdict(dict)
        for unit in self.kept:
            found[unit.layer].setdefault(unit.at, []).append(unit.number or 0)
        return found

    def describe(self) -> dict[str, Any]:
        kept = [*map(str, self.kept)]
        return {"type": "Circuit", "site": self.site, "kept": kept, "tokens": self.tokens, **self.donors.describe()}

    def __repr__(self) -> str:
        return f"Circuit({len(self.kept)} {KINDS[str(self.site).partition('.')[0]]}s)"
