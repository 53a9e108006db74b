"""One circuit as an object: to explore, to set beside another, and to export."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.analyzers.acc.circuit import (
    SIDE_NAMES,
    CircuitEdge,
    CircuitFiring,
    CircuitNode,
    MergedCircuit,
    PromptCircuit,
    RemovalEffect,
    SignalEdge,
)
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
from interp.report.figures import figure_file
from interp.store import to_plain, write_whole
from interp.store.plain import json_checksum

if TYPE_CHECKING:
    import networkx

Details = Mapping[int, Sequence[tuple[str, str]]]
"""Named lines about edges, by index."""


@dataclass(frozen=True, repr=False)
class TracedCircuit:
    """`result.circuit(0)` draws itself in Jupyter; `.save("circuit.svg")`, `.to_networkx()`, `.beside(other)`."""

    graph: PromptCircuit | MergedCircuit
    tokens: list[str]
    title: str
    output: str
    """What the seeds write."""
    details: Details = field(default_factory=dict)
    """What a study found of its edges, for the explorer to show."""

    @cached_property
    def data(self) -> dict[str, Any]:
        """Its `nodes`, `edges` and the rest, as in the result."""
        return to_plain(self.graph)

    @property
    def nodes(self) -> list[dict[str, Any]]:
        return self.data["nodes"]

    @property
    def edges(self) -> list[dict[str, Any]]:
        return self.data["edges"]

    def main_edges(self) -> list[int]:
        """The indexes of the edges into heads, from those that lead most strongly to the output."""
        return self.graph.main_edges()

    def main_firings(self) -> list[int]:
        """The indexes of the nodes that have edges into them, in the same order."""
        return self.graph.main_firings()

    def node_name(self, index: int | None) -> str:
        """In words, with the prompt's tokens. None is the output."""
        if index is None:
            return self.output
        node = self.graph.nodes[index]
        merged = isinstance(self.graph, MergedCircuit)  # its tokens are roles, which need no position beside them
        dest, src = (self.tokens[end] if merged else token_at(self.tokens, end) for end in (node.dest, node.src))
        if node.kind == "head":
            return f"head {node.layer}.{node.head} {dest}→{src}"
        if node.kind == "attn_bias":
            return f"layer {node.layer}'s output bias b_O at {dest}"
        return "the head's own bias" if node.kind == "qk_offset" else f"{node.component} at {dest}"

    def edge_name(self, index: int) -> str:
        """Its two nodes and its side, in words."""
        edge = self.graph.edges[index]
        into = "" if edge.downstream is None else f"the {SIDE_NAMES[edge.side]} of "
        return f"{self.node_name(edge.upstream)} into {into}{self.node_name(edge.downstream)}"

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
        for index, node in enumerate(self.graph.nodes):
            ends = {"dest_token": self.tokens[node.dest], "src_token": self.tokens[node.src]}
            graph.add_node(index, **_filled(node), **ends, label=self.node_name(index))
        for index, edge in enumerate(self.graph.edges):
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

    def to_svg(self, *, threshold: float | None = None, biases: bool = False) -> str:
        """The explorer's picture; by default at the threshold that it opens with."""
        return svg_file(network(self).still(threshold, biases))

    def to_html(self) -> str:
        return html_page(self.title, [explorer([self])])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """By the name's ending: `.svg`, `.pdf`, `.png`, `.graphml` or `.html`."""
        writers: dict[str, Any] = dict.fromkeys((".pdf", ".png"), lambda: figure_file([network(self).still()], path))
        writers |= {".svg": self.to_svg, ".graphml": self.to_graphml, ".html": self.to_html}
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise InterpError(f"A circuit is saved as .svg, .pdf, .png, .graphml or .html, not as {os.fspath(path)!r}.")
        return write_whole(path, writers[suffix]())

    def describe(self) -> dict[str, Any]:
        """What a result records when this circuit is among its settings."""
        digest = json_checksum(self.data)
        return {"type": "TracedCircuit", "title": self.title, "sha256": digest}

    def __repr__(self) -> str:
        return f"TracedCircuit({printable(self.title)!r}, {len(self.graph.nodes)} nodes, {len(self.graph.edges)} edges)"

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


def _filled(record: CircuitNode | CircuitEdge) -> dict[str, Any]:
    return {key: value for key, value in to_plain(record).items() if value is not None}


_LEGEND = ["into a query", "into a key", "into the output"]
_CAPTION = (
    "A head stands above the token that it attends from, and names the one that it attends to. An edge's weight is the "
    "attention that its signal accounts for; one into the output is judged by its share of those. An edge is "
    "drawn while it has a way to the output, and the heavier the more of the output's weight flows down through it."
)


def explorer(
    circuits: Sequence[TracedCircuit], beside: int | None = None, title: str = "", prompts: Sequence[int] = ()
) -> Explorer:
    networks = [replace(network(circuit), prompt=prompt) for circuit, prompt in zip_longest(circuits, prompts)]
    return Explorer(networks, beside, title, _CAPTION)


def head_label(circuit: TracedCircuit, index: int) -> str:
    """`9.9→Mary`, with the position of a word that comes twice."""
    node, words = circuit.graph.nodes[index], [token.strip(" ") for token in circuit.tokens]
    word = words[node.src] if words.count(words[node.src]) == 1 else token_at(circuit.tokens, node.src)
    return f"{node.layer}.{node.head}→{word}"


def network(circuit: TracedCircuit) -> Network:
    top = max((node.layer for node in circuit.graph.nodes), default=0) + 1
    levels = ["embed", *(name for layer in range(top) for name in (f"layer {layer}", "")), "output"]
    root = NetworkNode(
        circuit.output.partition(" over ")[0], len(circuit.tokens) - 1, len(levels) - 1, "root", circuit.output
    )
    own = circuit.graph if isinstance(circuit.graph, PromptCircuit) else None
    rows = {(row.layer, row.head, row.dest): row.weights for row in (own.rows if own else ())}
    firings = {firing.node: firing for firing in (own.firings if own else ())}
    nodes = [_drawn_node(circuit, index, rows, firings.get(index)) for index in range(len(circuit.graph.nodes))]
    seeds = sum(abs(circuit.graph.edges[index].weight) for index in circuit.graph.incoming[None]) or 1.0
    flow = circuit.graph.flows
    most = max(flow, default=0.0) or 1.0
    edges = [_drawn_edge(circuit, index, seeds, (own / most) ** 0.5) for index, own in enumerate(flow)]
    return Network(circuit.title, circuit.tokens, levels, [root, *nodes], edges, _LEGEND)


def _drawn_node(
    circuit: TracedCircuit, index: int, rows: Mapping[Any, list[float]], firing: CircuitFiring | None
) -> NetworkNode:
    node, name = circuit.graph.nodes[index], circuit.node_name(index)
    layer, dest, kind, key = node.layer, node.dest, node.kind, node.component
    drawn = partial(NetworkNode, position=dest, tooltip=name, remark=_share(node).capitalize())
    if kind == "head":
        notes = [_removal(node, firing.removal(side)) for side in SIDE_NAMES] if firing else []
        row = rows.get((layer, node.head, dest), ())
        label, level = head_label(circuit, index), 2 * layer + 1
        return drawn(label, level=level, style="strong", key=key, row=row, mark=node.src, notes=notes)
    if kind in ("mlp", "mixer"):
        return drawn(key, level=2 * layer + 1 + (kind == "mlp"), key=key)
    minor = kind != "embed" and all(circuit.graph.edges[studied].upstream != index for studied in circuit.details)
    if kind == "attn_bias":
        return drawn(f"b_O {layer}", level=2 * layer + 1, minor=minor)
    return drawn("embed" if kind == "embed" else "own bias", level=0, minor=minor)


def _drawn_edge(circuit: TracedCircuit, index: int, seeds: float, strength: float) -> NetworkEdge:
    edge = circuit.graph.edges[index]
    facts = [] if edge.downstream is None else [f"edge {index}"]
    facts += [_share(edge)] if edge.share is not None else []
    if channels := edge.channels:
        facts.append(f"channel{'s' * (len(channels) > 1)} {' '.join(map(str, channels))}")
    facts += (
        [f"norm {number(edge.signal_norm)}"] if isinstance(edge, SignalEdge) and edge.signal_norm is not None else []
    )
    source, weight, summary = edge.upstream + 1, edge.weight, ", ".join(facts)
    if edge.downstream is None:
        return NetworkEdge(source, 0, abs(weight) / seeds, strength, 2, number(weight, "+.2f"), summary)
    style, details = list(SIDE_NAMES).index(edge.side), circuit.details.get(index, ())
    return NetworkEdge(
        source, edge.downstream + 1, abs(weight), strength, style, number(weight, ".3f"), summary, details
    )


def _removal(node: CircuitNode, outcome: RemovalEffect) -> str:
    if outcome.after is None:
        return f"Not resolved within {outcome.removals} removals."
    return (
        f"Without these signals, attention falls from {number(node.attention)} to {number(outcome.after)}. "
        f"Without as many random channels, it is {number(outcome.control)}."
    )


def _share(record: CircuitNode | CircuitEdge) -> str:
    return f"in {record.share:.0%} of the circuits" if record.share is not None else ""
