"""Which parts of a saved circuit lead most strongly to the output.

This chooses what to show or study first, and is no part of the method.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def incoming(circuit: Mapping[str, Any]) -> dict[int | None, list[int]]:
    """The indexes of the edges into each node, heaviest first. The seeds are under None."""
    into: dict[int | None, list[int]] = {node: [] for node in [None, *range(len(circuit["nodes"]))]}
    for index, edge in sorted(enumerate(circuit["edges"]), key=lambda item: -item[1]["weight"]):
        into[edge["downstream"]].append(index)
    return into


def flows(circuit: Mapping[str, Any]) -> list[float]:
    """For each edge. A unit starts at the answer, and is divided among each node's incoming edges by their weights."""
    nodes, edges, into = circuit["nodes"], circuit["edges"], incoming(circuit)
    flow = [0.0] * len(edges)
    held: defaultdict[int | None, float] = defaultdict(float, {None: 1.0})
    for target in [None, *sorted(range(len(nodes)), key=lambda i: -nodes[i]["layer"])]:
        total = sum(abs(edges[i]["weight"]) for i in into[target]) or 1.0
        for i in into[target]:
            flow[i] = held[target] * abs(edges[i]["weight"]) / total
            held[edges[i]["upstream"]] += flow[i]
    return flow


def main_edges(circuit: Mapping[str, Any]) -> list[int]:
    flow = flows(circuit)
    inner = (index for index, edge in enumerate(circuit["edges"]) if edge["downstream"] is not None)
    return sorted(inner, key=lambda index: -flow[index])


def main_firings(circuit: Mapping[str, Any]) -> list[int]:
    flow, into = flows(circuit), incoming(circuit)
    nodes = [node for node, edges in into.items() if node is not None and edges]
    return sorted(nodes, key=lambda node: -sum(flow[i] for i in into[node]))
