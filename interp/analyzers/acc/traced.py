"""One circuit as an object: to explore, to set beside another, and to export."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.analyzers.acc.circuit import SIDE_NAMES, component_name
from interp.errors import InterpError
from interp.report import (
    Explorer,
    Network,
    NetworkEdge,
    NetworkNode,
    html_fragment,
    html_page,
    number,
    printable,
    svg_file,
    token_at,
)
from interp.store import write_whole

if TYPE_CHECKING:
    import networkx

Details = Mapping[int, Sequence[tuple[str, str]]]
"""Named lines about edges, by index."""

_LEGEND = ["into a query", "into a key", "into the output"]
_CAPTION = (
    "A head stands above the token that it attends from, and names the one that it attends to. An edge's weight is the "
    "attention that its signal accounts for; the threshold judges a seed by its share of all the seeds. An edge is "
    "drawn while it has a way to the output, and the heavier the more of the output's weight flows down through it."
)


@dataclass(frozen=True, repr=False)
class TracedCircuit:
    """`result.circuit(0)` draws itself in Jupyter; `.save("circuit.svg")`, `.to_networkx()`, `.beside(other)`."""

    data: Mapping[str, Any]
    """Its `nodes` and `edges`, as in the result."""
    tokens: list[str]
    title: str
    output: str
    """What the seeds write."""
    details: Details = field(default_factory=dict)
    roles: bool = False
    """Whether `tokens` are the roles of a merged graph, which need no position beside them."""

    @property
    def nodes(self) -> list[dict[str, Any]]:
        return self.data["nodes"]

    @property
    def edges(self) -> list[dict[str, Any]]:
        return self.data["edges"]

    @cached_property
    def incoming(self) -> defaultdict[int | None, list[int]]:
        """The indexes of the edges into each node, heaviest first. The seeds are under None."""
        incoming: defaultdict[int | None, list[int]] = defaultdict(list)
        for index, edge in sorted(enumerate(self.edges), key=lambda item: -item[1]["weight"]):
            incoming[edge["downstream"]].append(index)
        return incoming

    @cached_property
    def _flows(self) -> list[float]:
        """A unit starts at the answer, and is divided among each node's incoming edges by their weights. This chooses
        what to show or study first, and is no part of the method."""
        flows = [0.0] * len(self.edges)
        held: defaultdict[int | None, float] = defaultdict(float, {None: 1.0})
        for target in [None, *sorted(range(len(self.nodes)), key=lambda i: -self.nodes[i]["layer"])]:
            total = sum(abs(self.edges[i]["weight"]) for i in self.incoming[target]) or 1.0
            for i in self.incoming[target]:
                flows[i] = held[target] * abs(self.edges[i]["weight"]) / total
                held[self.edges[i]["upstream"]] += flows[i]
        return flows

    def main_edges(self) -> list[int]:
        """The indexes of the edges into heads, from those that lead most strongly to the output."""
        inner = (index for index, edge in enumerate(self.edges) if edge["downstream"] is not None)
        return sorted(inner, key=lambda index: -self._flows[index])

    def main_firings(self) -> list[int]:
        """The indexes of the nodes that have edges into them, in the same order."""
        nodes = sorted({edge["downstream"] for edge in self.edges} - {None})
        return sorted(nodes, key=lambda node: -sum(self._flows[i] for i in self.incoming[node]))

    def node_name(self, index: int | None) -> str:
        if index is None:
            return self.output
        node = self.nodes[index]
        dest, src = (self.tokens[node[end]] if self.roles else token_at(self.tokens, node[end]) for end in SIDE_NAMES)
        if node["kind"] == "head":
            return f"head {node['layer']}.{node['head']} {dest}→{src}"
        return "the head's own bias" if node["kind"] == "qk_offset" else f"{component_name(node)} at {dest}"

    def head_label(self, index: int) -> str:
        """`9.9→Mary`."""
        node = self.nodes[index]
        return f"{node['layer']}.{node['head']}→{self.tokens[node['src']].strip(' ')}"

    def edge_name(self, index: int) -> str:
        edge = self.edges[index]
        into = "" if edge["downstream"] is None else f"the {SIDE_NAMES[edge['side']]} of "
        return f"{self.node_name(edge['upstream'])} into {into}{self.node_name(edge['downstream'])}"

    def beside(self, other: "TracedCircuit") -> "SideBySide":
        """The two in one view, with the heads and MLPs that only one of them has marked."""
        if not isinstance(other, TracedCircuit):
            raise InterpError(f"`beside` takes a circuit, such as `result.circuit(1)`, not a {type(other).__name__}.")
        return SideBySide(self, other)

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Nodes and edge keys are their indexes in the result, and seeds lead to the node `"output"`."""
        import networkx

        graph = networkx.MultiDiGraph(name=self.title)
        graph.add_node("output", kind="output", label=self.output)
        for index, node in enumerate(self.nodes):
            ends = {f"{end}_token": self.tokens[node[end]] for end in SIDE_NAMES}
            graph.add_node(index, **_filled(node), **ends, label=self.node_name(index))
        for index, edge in enumerate(self.edges):
            rest = _filled(edge)
            graph.add_edge(rest.pop("upstream"), rest.pop("downstream", "output"), index, **rest)
        return graph

    def to_graphml(self) -> str:
        """GraphML has neither lists nor control characters, so the one become words and the other escapes."""
        import networkx

        graph = self.to_networkx()
        for values in (graph.graph, *graph.nodes.values(), *graph.edges.values()):
            for key, value in values.items():
                if isinstance(value, str | list):
                    values[key] = printable(value if isinstance(value, str) else " ".join(map(str, value)))
        return "\n".join(networkx.generate_graphml(graph, named_key_ids=True)) + "\n"

    def to_svg(self, threshold: float | None = None, biases: bool = False) -> str:
        """The explorer's picture; by default at the threshold that it opens with."""
        return svg_file(self.network().still(threshold, biases))

    def to_html(self) -> str:
        return html_page(self.title, [explorer([self])])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """By the name's ending: `.svg`, `.graphml` or `.html`."""
        writers: dict[str, Any] = {".svg": self.to_svg, ".graphml": self.to_graphml, ".html": self.to_html}
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise InterpError(f"A circuit is saved as .svg, .graphml or .html, not as {os.fspath(path)!r}.")
        return write_whole(path, writers[suffix]())

    def network(self) -> Network:
        top = max((node["layer"] for node in self.nodes), default=0) + 1
        levels = ["embed", *(name for layer in range(top) for name in (f"layer {layer}", "")), "output"]
        root = NetworkNode(
            self.output.partition(" over ")[0], len(self.tokens) - 1, len(levels) - 1, "root", self.output
        )
        rows = {(row["layer"], row["head"], row["dest"]): row["weights"] for row in self.data.get("rows", ())}
        firings = {firing["node"]: firing for firing in self.data.get("firings", ())}
        nodes = [self._drawn_node(index, rows, firings.get(index)) for index in range(len(self.nodes))]
        seeds = sum(abs(self.edges[index]["weight"]) for index in self.incoming[None]) or 1.0
        most = max(self._flows, default=0.0) or 1.0
        edges = [self._drawn_edge(index, seeds, (flow / most) ** 0.5) for index, flow in enumerate(self._flows)]
        return Network(self.title, self.tokens, levels, [root, *nodes], edges, _LEGEND)

    def _drawn_node(self, index: int, rows: Mapping[Any, list[float]], firing: dict[str, Any] | None) -> NetworkNode:
        node, name = self.nodes[index], self.node_name(index)
        layer, dest, kind, key = node["layer"], node["dest"], node["kind"], component_name(node)
        drawn = partial(NetworkNode, position=dest, tooltip=name, remark=_share(node).capitalize())
        if kind == "head":
            notes = [_removal(node, firing, side) for side in SIDE_NAMES] if firing else []
            row = rows.get((layer, node["head"], dest), ())
            label, level = self.head_label(index), 2 * layer + 1
            return drawn(label, level=level, style="strong", key=key, row=row, mark=node["src"], notes=notes)
        if kind == "mlp":
            return drawn(key, level=2 * layer + 2, key=key)
        if kind == "attn_bias":
            return drawn(f"bias {layer}", level=2 * layer + 1, minor=True)
        return drawn("embed" if kind == "embed" else "own bias", level=0, minor=kind != "embed")

    def _drawn_edge(self, index: int, seeds: float, strength: float) -> NetworkEdge:
        edge = self.edges[index]
        facts = [] if edge["downstream"] is None else [f"edge {index}"]
        facts += [_share(edge)] if "share" in edge else []
        if channels := edge["channels"]:
            facts.append(f"channel{'s' * (len(channels) > 1)} {' '.join(map(str, channels))}")
        facts += [f"norm {number(edge['signal_norm'])}"] if edge.get("signal_norm") is not None else []
        source, weight, summary = edge["upstream"] + 1, edge["weight"], ", ".join(facts)
        if edge["downstream"] is None:
            return NetworkEdge(source, 0, abs(weight) / seeds, strength, 2, number(weight, "+.2f"), summary)
        style, details = list(SIDE_NAMES).index(edge["side"]), self.details.get(index, ())
        return NetworkEdge(
            source, edge["downstream"] + 1, abs(weight), strength, style, number(weight, ".3f"), summary, details
        )

    def __repr__(self) -> str:
        return f"TracedCircuit({printable(self.title)!r}, {len(self.nodes)} nodes, {len(self.edges)} edges)"

    def _repr_html_(self) -> str:
        return html_fragment([explorer([self])])


@dataclass(frozen=True)
class SideBySide:
    """Two circuits that draw themselves in Jupyter, or `save` as one page."""

    left: TracedCircuit
    right: TracedCircuit

    def to_html(self) -> str:
        return html_page("Two circuits", [explorer([self.left, self.right], beside=1)])

    def save(self, path: str | os.PathLike[str]) -> Path:
        if Path(path).suffix.lower() != ".html":
            raise InterpError(f"Two circuits are saved as .html, not as {os.fspath(path)!r}. Save each as .svg.")
        return write_whole(path, self.to_html())

    def _repr_html_(self) -> str:
        return html_fragment([explorer([self.left, self.right], beside=1)])


def explorer(circuits: Sequence[TracedCircuit], beside: int | None = None, title: str = "") -> Explorer:
    return Explorer([circuit.network() for circuit in circuits], beside, title, _CAPTION)


def _removal(node: dict[str, Any], firing: dict[str, Any], side: str) -> str:
    outcome = firing[side]
    if outcome["after"] is None:
        return f"Not resolved within {outcome['removals']} removals."
    return (
        f"Without these signals, attention falls from {number(node['attention'])} to {number(outcome['after'])}. "
        f"Without random channels, it is {number(outcome['control'])}."
    )


def _share(record: Mapping[str, Any]) -> str:
    return f"in {record['share']:.0%} of the circuits" if "share" in record else ""


def _filled(record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: list(value) if isinstance(value, list) else value for key, value in record.items() if value is not None
    }
