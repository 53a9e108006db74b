"""Chooses a graph's nodes, and finds the direct edges among them.

Nodes are in the order units, errors (by layer, then position), tokens, logits.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.graph import influence
from interp.analyzers.graph.attributions import Attributions, UnitTable
from interp.analyzers.graph.findings import DirectEdge, GraphPart
from interp.analyzers.graph.propagation import Placed, edge_weights, writing_stage
from interp.engine import FrozenPass, require_memory
from interp.progress import progress_bar

_ROUNDS, _LEAST_ROUND = 16, 32


@dataclass(frozen=True)
class NodeSet:
    """Nodes, with what they write."""

    parts: list[GraphPart]
    units: UnitTable
    """The first of them."""
    writes: Placed
    """Of all but the logits."""

    def of_kind(self, *kinds: str) -> Bool[Tensor, "node"]:
        return torch.tensor([part.kind in kinds for part in self.parts])

    @property
    def weights(self) -> Float[Tensor, "node"]:
        """Where influence starts: each logit's probability."""
        return torch.tensor([part.probability or 0.0 for part in self.parts], dtype=self.writes.vectors.dtype)

    def keep(self, kept: Bool[Tensor, "node"]) -> "NodeSet":
        parts = [part for part, keep in zip(self.parts, kept.tolist(), strict=True) if keep]
        writers = kept[: len(self.writes.rows)].nonzero()[:, 0]
        return NodeSet(parts, self.units[kept[: len(self.units)]], self.writes.take(writers))


def all_nodes(frozen: FrozenPass, found: Attributions, ids: list[int], logits: list[GraphPart], kind: str) -> NodeSet:
    """`kind` is that of the units. Beside features, errors at the first position count as zero, as they do."""
    units, positions, parts = found.units, torch.arange(len(ids)), []
    for (layer, position, unit), activation, attribution in zip(
        units.places.tolist(), units.activations.tolist(), units.attributions.tolist(), strict=True
    ):
        numbers = getattr(frozen.blocks[layer].mlp, "numbers", None)
        parts.append(GraphPart(kind, layer, position, numbers[unit] if numbers else unit, activation, attribution))
    writes = [units.placed(frozen, reading=False)]
    for (layer, site), attributions in found.unexplained.items():
        vectors, values = frozen.blocks[layer].unexplained[site], attributions.tolist()
        if kind == "feature" and site == "mlp_out":
            vectors, values[0] = torch.cat([0 * vectors[:1], vectors[1:]]), 0.0
        parts += [GraphPart("error", layer, position, None, None, own, site) for position, own in enumerate(values)]
        writes.append(Placed.at(writing_stage(layer, site), positions, vectors))
    parts += [GraphPart("token", None, i, ids[i], None, own) for i, own in enumerate(found.tokens.tolist())]
    return NodeSet([*parts, *logits], units, Placed.joined([*writes, Placed.at(0, positions, frozen.embed)]))


def connect(
    frozen: FrozenPass, nodes: NodeSet, logits: Placed, most: int | None
) -> tuple[NodeSet, Float[Tensor, "target source"]]:
    """The nodes that are left, and their adjacency. Of more than `most` units, the most influential are expanded
    first, and the others are ranked again after each round."""
    count, units, writers = len(nodes.parts), len(nodes.units), len(nodes.writes.rows)
    most = min(most or units, units)
    size = 24.0 * max((most + count - units) ** 2, most * count // 2)
    require_memory(size, torch.device("cpu"), f"A graph of {most:,} nodes", "Lower `max_nodes`.")
    reads, waiting = nodes.units.placed(frozen, reading=True), torch.ones(units, dtype=torch.bool)
    rows, targets = torch.zeros(0, count, dtype=nodes.weights.dtype), torch.zeros(0, dtype=torch.long)
    chosen = torch.arange(units if most == units else 0)
    batch, named = Placed.joined([reads.take(chosen), logits]), torch.cat([chosen, torch.arange(writers, count)])
    with progress_bar(most, "edges", " nodes") as bar:
        while len(named):
            found = torch.nn.functional.pad(edge_weights(frozen, batch, nodes.writes, None), (0, count - writers))
            rows, targets, waiting[chosen] = torch.cat([rows, found]), torch.cat([targets, named]), False
            bar.update(len(chosen))
            more = min(max(most // _ROUNDS, _LEAST_ROUND), most - int((~waiting).sum()))
            ranks = influence.influence(influence.shares(rows), nodes.weights, targets)[:units] if more else waiting * 0
            named = chosen = ranks.masked_fill(~waiting, -1).topk(more).indices
            batch = reads.take(chosen)
    kept = torch.cat([~waiting, torch.ones(count - units, dtype=torch.bool)])
    adjacency = rows.new_zeros(int(kept.sum()), int(kept.sum()))
    adjacency[(kept.cumsum(0) - 1)[targets]] = rows[:, kept]
    return nodes.keep(kept), adjacency


def pruned(nodes: NodeSet, adjacency: Tensor, prune: bool, features: bool) -> tuple[NodeSet, list[DirectEdge]]:
    """Neurons were chosen by their exact attributions, so of their graph only edges are pruned."""
    weights, kept, edges = nodes.weights, torch.ones(len(adjacency), dtype=torch.bool), adjacency != 0
    if prune and features:
        kept, edges = influence.prune(adjacency, weights, nodes.of_kind("feature"), nodes.of_kind("error"))
    elif prune:
        edges = influence.main_edges(adjacency, weights)
    shares = influence.cumulative_influence(adjacency, weights).tolist()
    nodes = replace(nodes, parts=[replace(part, influence=own) for part, own in zip(nodes.parts, shares, strict=True)])
    edges, adjacency = edges[kept][:, kept], adjacency[kept][:, kept]
    found = zip(edges.nonzero().tolist(), adjacency[edges].tolist(), strict=True)
    return nodes.keep(kept), [DirectEdge(source, target, weight) for (target, source), weight in found]
