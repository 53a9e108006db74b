"""Graphs over prompts that a reader can thin out, click through and set side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from interp.report.graph import Graph, GraphEdge, GraphNode
from interp.report.text import printable


@dataclass(frozen=True)
class NetworkNode(GraphNode):
    key: str = ""
    """Nodes of two networks with one key are the same part of the model."""
    minor: bool = False
    """Folded away at first."""
    remark: str = ""
    row: Sequence[float] = ()
    """A weight from 0 to 1 for each of the first tokens."""
    mark: int | None = None
    """The token to point out in `row`."""
    notes: Sequence[str] = ()
    """A line about its incoming edges of each style."""
    details: Sequence[tuple[str, str]] = ()
    """Named lines, shown when it is clicked."""


@dataclass(frozen=True)
class NetworkEdge:
    source: int
    target: int
    size: float
    """What the threshold is compared with."""
    strength: float
    """From 0 to 1: how heavily it is drawn."""
    style: int
    weight: str
    """As it is written."""
    summary: str = ""
    details: Sequence[tuple[str, str]] = ()
    """Named lines, shown under the edge when its target is clicked."""
    label: str = ""
    """Written on the edge."""


@dataclass(frozen=True)
class Network:
    """A graph for the explorer. Every edge leads to a higher level, or within one to a later token."""

    name: str
    tokens: Sequence[str]
    levels: Sequence[str]
    nodes: Sequence[NetworkNode]
    edges: Sequence[NetworkEdge]
    legend: Sequence[str]
    hint: str = "Click a node for its attention, and for the edges into it."
    first_edges: int = 70
    """How many it opens with: by default about as many as can be told apart."""
    padding: int = 0
    """More pixels between its rows and columns, to leave room for labels on edges."""
    prompt: int | None = None
    """Whose `Fold` opens when it is chosen."""

    @cached_property
    def reach(self) -> list[float]:
        """For each edge, the highest threshold at which it still has a way to the first node."""
        of_nodes, of_edges = [math.inf] + [0.0] * (len(self.nodes) - 1), [0.0] * len(self.edges)
        places = [(-node.level, -node.position) for node in self.nodes]
        for index, edge in sorted(enumerate(self.edges), key=lambda item: places[item[1].target]):
            of_edges[index] = min(edge.size, of_nodes[edge.target])
            of_nodes[edge.source] = max(of_nodes[edge.source], of_edges[index])
        return of_edges

    @property
    def first_threshold(self) -> float:
        major = (reach for reach, edge in zip(self.reach, self.edges, strict=True) if not self.nodes[edge.source].minor)
        ordered = sorted(major, reverse=True)
        if len(ordered) <= self.first_edges:
            return 0.0
        return min((reach for reach in ordered if reach > ordered[self.first_edges]), default=ordered[0])

    def still(self, threshold: float | None = None, minor: bool = False) -> Graph:
        """The picture at one threshold, for where no script runs."""
        threshold = self.first_threshold if threshold is None else threshold
        edges = [
            edge
            for edge, reach in zip(self.edges, self.reach, strict=True)
            if reach >= threshold and (minor or not self.nodes[edge.source].minor)
        ]
        place = {node: index for index, node in enumerate(sorted({0, *(edge.source for edge in edges)}))}

        def drawn(edge: NetworkEdge) -> GraphEdge:
            tooltip = f"{self.nodes[edge.source].tooltip} to {self.nodes[edge.target].tooltip}: {edge.weight}"
            return GraphEdge(place[edge.source], place[edge.target], edge.strength, edge.style, tooltip, edge.label)

        caption = f"{len(edges)} of {len(self.edges)} edges, at a threshold of {threshold:.3f}."
        nodes = [self.nodes[node] for node in place]
        return Graph(self.tokens, self.levels, nodes, [*map(drawn, edges)], self.legend, "", caption, self.padding)

    def payload(self) -> dict[str, Any]:
        """What the page's script reads."""
        return _printable(
            {
                **{
                    key: getattr(self, key)
                    for key in ("name", "tokens", "levels", "legend", "hint", "padding", "prompt")
                },
                "threshold": self.first_threshold,
                "nodes": [vars(node) | {"row": [round(weight, 3) for weight in node.row]} for node in self.nodes],
                "edges": [vars(edge) | {"reach": reach} for edge, reach in zip(self.edges, self.reach, strict=True)],
            }
        )


@dataclass(frozen=True)
class Explorer:
    """An interactive view of one or more networks."""

    networks: Sequence[Network]
    beside: int | None = None
    """The network that opens beside the first."""
    title: str = ""
    caption: str = ""
    template: ClassVar[str] = "explorer"

    def terminal(self) -> None:
        return None

    def payload(self) -> dict[str, Any]:
        return {"networks": [network.payload() for network in self.networks], "beside": self.beside}

    def stills(self) -> list[Graph]:
        return [self.networks[index].still() for index in (0, self.beside) if index is not None]


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_printable, value)]
    return printable(value) if isinstance(value, str) else value
