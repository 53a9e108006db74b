"""A graph's nodes as an edit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from interp.analyzers.base.guards import refuse_other_model
from interp.analyzers.graph.findings import GraphPart
from interp.analyzers.graph.transcoders import Transcoders, attach_transcoders
from interp.engine import Edit, Feed, Model, Site, upload
from interp.errors import InterpError


@dataclass(frozen=True, eq=False, repr=False)
class ScaleNodes(Edit):
    """Multiplies a site, or some of its units."""

    factor: float
    units: Sequence[int] | None = None

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        factors = torch.ones(value.shape[-1])
        factors[slice(None) if self.units is None else list(self.units)] = self.factor
        return value * upload(factors, value.device, value.dtype)


@dataclass(frozen=True, eq=False)
class NodeEdit:
    """What `result.ablate(nodes)` and `result.scale(nodes, factor)` return, for `model.edit`."""

    nodes: Sequence[GraphPart]
    factor: float
    everywhere: bool
    transcoders: Any
    found_on: Mapping[str, Any] | None

    def edits(self, model: Model) -> list[Edit]:
        refuse_other_model(self.found_on, model, "To edit this one all the same, give check_model=False.")
        attached = {} if self.transcoders is None else attach_transcoders(model, self.transcoders)
        return node_edits(self.nodes, self.factor, attached, self.everywhere)


def node_edits(
    nodes: Iterable[GraphPart], factor: float, transcoders: Transcoders, everywhere: bool = False
) -> list[Edit]:
    """Each node at its own position, or `everywhere`. An error is its layer's whole output."""
    places: defaultdict[tuple[str, int | None, int | None], set[int]] = defaultdict(set)
    for node in nodes:
        places[node.site or node.kind, node.layer, None if everywhere else node.position].add(node.index or 0)
    edits: list[Edit] = []
    for (kind, layer, at), indexes in places.items():
        if kind == "feature":
            if layer is None or layer not in transcoders:
                raise InterpError("A result does not hold its transcoders. To edit features, give `transcoders` again.")
            own = transcoders[layer].scale(sorted(indexes), factor, at=at)
            edits += own if isinstance(own, list) else [own]
        elif kind == "neuron":
            edits.append(ScaleNodes(f"mlp_post.{layer}", factor, sorted(indexes), at=at))
        else:
            edits.append(ScaleNodes(f"{kind}.{layer}", factor, at=at))
    return edits
