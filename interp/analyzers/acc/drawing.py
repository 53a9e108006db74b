"""A circuit as the explorer's nodes and edges."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from interp.analyzers.acc.circuit import SIDE_NAMES, component_name
from interp.analyzers.acc.flows import flows, incoming
from interp.report import Explorer, Network, NetworkEdge, NetworkNode, number

if TYPE_CHECKING:
    from interp.analyzers.acc.traced import TracedCircuit

_LEGEND = ["into a query", "into a key", "into the output"]
_CAPTION = (
    "A head stands above the token that it attends from, and names the one that it attends to. An edge's weight is the "
    "attention that its signal accounts for; the threshold judges a seed by its share of all the seeds. An edge is "
    "drawn while it has a way to the output, and the heavier the more of the output's weight flows down through it."
)


def explorer(circuits: Sequence["TracedCircuit"], beside: int | None = None, title: str = "") -> Explorer:
    return Explorer([network(circuit) for circuit in circuits], beside, title, _CAPTION)


def head_label(circuit: "TracedCircuit", index: int) -> str:
    """`9.9→Mary`."""
    node = circuit.nodes[index]
    return f"{node['layer']}.{node['head']}→{circuit.tokens[node['src']].strip(' ')}"


def network(circuit: "TracedCircuit") -> Network:
    top = max((node["layer"] for node in circuit.nodes), default=0) + 1
    levels = ["embed", *(name for layer in range(top) for name in (f"layer {layer}", "")), "output"]
    root = NetworkNode(
        circuit.output.partition(" over ")[0], len(circuit.tokens) - 1, len(levels) - 1, "root", circuit.output
    )
    rows = {(row["layer"], row["head"], row["dest"]): row["weights"] for row in circuit.data.get("rows", ())}
    firings = {firing["node"]: firing for firing in circuit.data.get("firings", ())}
    nodes = [_drawn_node(circuit, index, rows, firings.get(index)) for index in range(len(circuit.nodes))]
    seeds = sum(abs(circuit.edges[index]["weight"]) for index in incoming(circuit.data)[None]) or 1.0
    flow = flows(circuit.data)
    most = max(flow, default=0.0) or 1.0
    edges = [_drawn_edge(circuit, index, seeds, (own / most) ** 0.5) for index, own in enumerate(flow)]
    return Network(circuit.title, circuit.tokens, levels, [root, *nodes], edges, _LEGEND)


def _drawn_node(
    circuit: "TracedCircuit", index: int, rows: Mapping[Any, list[float]], firing: dict[str, Any] | None
) -> NetworkNode:
    node, name = circuit.nodes[index], circuit.node_name(index)
    layer, dest, kind, key = node["layer"], node["dest"], node["kind"], component_name(node)
    drawn = partial(NetworkNode, position=dest, tooltip=name, remark=_share(node).capitalize())
    if kind == "head":
        notes = [_removal(node, firing, side) for side in SIDE_NAMES] if firing else []
        row = rows.get((layer, node["head"], dest), ())
        label, level = head_label(circuit, index), 2 * layer + 1
        return drawn(label, level=level, style="strong", key=key, row=row, mark=node["src"], notes=notes)
    if kind == "mlp":
        return drawn(key, level=2 * layer + 2, key=key)
    minor = kind != "embed" and all(circuit.edges[studied]["upstream"] != index for studied in circuit.details)
    if kind == "attn_bias":
        return drawn(f"bias {layer}", level=2 * layer + 1, minor=minor)
    return drawn("embed" if kind == "embed" else "own bias", level=0, minor=minor)


def _drawn_edge(circuit: "TracedCircuit", index: int, seeds: float, strength: float) -> NetworkEdge:
    edge = circuit.edges[index]
    facts = [] if edge["downstream"] is None else [f"edge {index}"]
    facts += [_share(edge)] if "share" in edge else []
    if channels := edge["channels"]:
        facts.append(f"channel{'s' * (len(channels) > 1)} {' '.join(map(str, channels))}")
    facts += [f"norm {number(edge['signal_norm'])}"] if edge.get("signal_norm") is not None else []
    source, weight, summary = edge["upstream"] + 1, edge["weight"], ", ".join(facts)
    if edge["downstream"] is None:
        return NetworkEdge(source, 0, abs(weight) / seeds, strength, 2, number(weight, "+.2f"), summary)
    style, details = list(SIDE_NAMES).index(edge["side"]), circuit.details.get(index, ())
    return NetworkEdge(
        source, edge["downstream"] + 1, abs(weight), strength, style, number(weight, ".3f"), summary, details
    )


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
