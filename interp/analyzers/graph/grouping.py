"""The picture of a graph: groups of its nodes, the links between them, and the heads that carry those links."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from interp.analyzers.graph.findings import UNITS, GraphPart, Hop, Link, NodeGroup
from interp.analyzers.graph.nodes import NodeSet
from interp.analyzers.graph.propagation import Placed, edge_weights, rows_at_once, walk_forward
from interp.engine import FrozenPass, Units, slices, upload

BANDS = 6
_GROUPS, _TOKENS, _SPLIT_LINKS, _HOPS = 16, 8, 8, 3


def band_of(layer: int, layers: int) -> int:
    return layer * min(BANDS, layers) // layers


def group_nodes(parts: list[GraphPart], sinks: list[int], layers: int) -> list[NodeGroup]:
    """The largest groups, from the tokens up. The last is the logit."""
    cells: defaultdict[tuple[int, int, str, bool], list[int]] = defaultdict(list)
    for index, part in enumerate(parts):
        if part.kind != "logit" and part.position not in sinks and part.attribution:
            band = -1 if part.layer is None else band_of(part.layer, layers)
            cells[band, part.position, part.kind, part.attribution > 0].append(index)
    sums = {cell: sum(parts[index].attribution for index in own) for cell, own in cells.items()}
    ranked = sorted(cells, key=lambda cell: -abs(sums[cell]))
    kept = [cell for cell in ranked if cell[0] < 0][:_TOKENS] + [cell for cell in ranked if cell[0] >= 0][:_GROUPS]
    groups = [NodeGroup(cell[2], cell[1], cell[0], cells[cell], sums[cell]) for cell in sorted(kept)]
    root = next(index for index, part in enumerate(parts) if part.kind == "logit")
    return [*groups, NodeGroup("logit", parts[root].position, BANDS, [root], parts[root].attribution)]


def link_groups(
    frozen: FrozenPass, nodes: NodeSet, groups: list[NodeGroup], logit: Placed
) -> tuple[list[NodeGroup], list[Link]]:
    """Each path to the logit is cut at the grouped nodes that it passes, and a link sums the pieces between two groups.
    So what enters a group, with the biases' part, is what leaves it."""
    members = torch.tensor([node for group in groups[:-1] for node in group.nodes], dtype=torch.long)
    owners = torch.tensor([index for index, group in enumerate(groups[:-1]) for _ in group.nodes], dtype=torch.long)
    sources = replace(nodes.writes.take(members), rows=owners)
    reading = [index for index, group in enumerate(groups) if group.kind in (*UNITS, "logit")]
    inner, order = members[members < len(nodes.units)].sort()
    units, rows = (
        nodes.units[inner],
        torch.searchsorted(torch.tensor(reading), owners[members < len(nodes.units)][order]),
    )
    reads, stopped = units.placed(frozen, reading=True), units.by_layer()
    reads = replace(reads, vectors=reads.vectors * upload(units.gradients, reads.vectors.device)[:, None])
    targets = replace(Placed.joined([reads, logit]), rows=torch.cat([rows, torch.tensor([len(reading) - 1])]))

    heads: dict[int, Tensor] = {}
    by_node = edge_weights(frozen, targets, sources, stopped, heads)
    flows = by_node.new_zeros(len(reading), len(groups)).index_add_(1, owners, by_node).tolist()
    links = [
        Link(source, target, weight)
        for target, row in zip(reading, flows, strict=True)
        for source, weight in enumerate(row)
        if weight and source != target
    ]
    links.sort(key=lambda link: -abs(link.weight))
    groups = [
        replace(group, attribution=sum(link.weight for link in links if link.upstream == index))
        for index, group in enumerate(groups[:-1])
    ] + groups[-1:]

    crossing = [link for link in links if groups[link.upstream].position != groups[link.downstream].position]
    split = {}
    for some in slices(min(len(crossing), _SPLIT_LINKS), rows_at_once(frozen, len(frozen.embed), True)):
        ends = [
            (link.upstream, reading.index(link.downstream), groups[link.downstream].position) for link in crossing[some]
        ]
        for link, parts in zip(crossing[some], split_by_head(frozen, sources, stopped, heads, ends), strict=True):
            split[link.upstream, link.downstream] = _largest(frozen, parts, groups[link.downstream].position)
    return groups, [replace(link, hops=split.get((link.upstream, link.downstream), [])) for link in links]


def split_by_head(
    frozen: FrozenPass,
    sources: Placed,
    stopped: dict[int, Units],
    heads: dict[int, Tensor],
    links: list[tuple[int, int, int]],
) -> list[dict[int, Tensor]]:
    """For each source's row, target's row and target's position: by layer, the link's parts `[head, key]`.

    A path between two positions enters the later one exactly once, so these add up to the link.
    """
    rows, parts = sorted({source for source, _, _ in links}), [dict[int, Tensor]() for _ in links]
    length = max(position for _, _, position in links) + 1
    for layer, values in walk_forward(frozen, sources.of_rows(rows), stopped, length, max(heads, default=-1) + 1):
        attention = frozen.blocks[layer].attention
        assert attention is not None
        for own, (source, target, position) in zip(parts, links, strict=True):
            carried = heads[layer][target] @ values[rows.index(source), :position].permute(1, 2, 0)
            own[layer] = (carried * attention.pattern[:, :, position, :position]).flatten(0, 1)
    return parts


def _largest(frozen: FrozenPass, parts: dict[int, Tensor], position: int) -> list[Hop]:
    """Those with the sign of their sum."""
    places = [(layer, head) for layer, own in parts.items() for head in range(len(own))]
    patterns = [one.pattern[:, :, position, :position].flatten() for i in parts if (one := frozen.blocks[i].attention)]
    weights, attention = torch.stack([torch.cat([*parts.values()]).flatten(), torch.cat(patterns)]).cpu()
    top = (weights * weights.sum().sign()).topk(min(_HOPS, len(weights)))
    return [
        Hop(
            places[index // position][0],
            places[index // position][1],
            index % position,
            float(weights[index]),
            float(attention[index]),
        )
        for index in top.indices[top.values > 0].tolist()
    ]
