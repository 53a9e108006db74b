"""A circuit in the prompt's own tokens: its seeds, its main firings and their causes, and a picture."""

from collections import defaultdict
from typing import Any

from interp.analyzers.predictions import name_options, show_each, show_prediction
from interp.analyzers.result import Result
from interp.report import Block, Fold, Graph, GraphEdge, GraphNode, Note, Table, number, token_at

_SEEDS, _FIRINGS, _CAUSES, _DRAWN_NODES, _LISTED_EDGES = 8, 8, 3, 45, 1000
_SIDES = {"dest": "query", "src": "key"}


class ACCResult(Result):
    """`circuits[prompt]` has `nodes`, `edges` and `firings`; `to_frame()` has one row for each edge."""

    def records(self) -> list[dict[str, Any]]:
        records = []
        for index, circuit in enumerate(self["circuits"]):
            for edge in circuit["edges"]:
                record = {"prompt": index, **edge}
                for end in ("upstream", "downstream"):
                    node = {} if edge[end] is None else circuit["nodes"][edge[end]]
                    record |= {f"{end}_{key}": node.get(key) for key in ("kind", "layer", "head", "dest", "src")}
                records.append(record)
        return records

    def findings(self) -> list[Block]:
        def show(index: int) -> list[Block]:
            probe = self.settings.get("direction") is not None
            return _CircuitView(self["circuits"][index], self.prompts[index]["tokens"], probe).blocks()

        return show_each(self.prompts, [circuit["prediction"] for circuit in self["circuits"]], show)


class _CircuitView:
    def __init__(self, circuit: dict[str, Any], tokens: list[str], probe: bool) -> None:
        self.circuit, self.tokens, self.probe = circuit, tokens, probe
        self.nodes, self.edges = circuit["nodes"], circuit["edges"]
        self.incoming: defaultdict[int | None, list[int]] = defaultdict(list)
        for index, edge in sorted(enumerate(self.edges), key=lambda item: -item[1]["weight"]):
            self.incoming[edge["downstream"]].append(index)
        # What to show first is decided by flow: a unit that starts at the answer and is divided among each
        # node's incoming edges by their weights. It orders the view, and is no part of the method.
        self.edge_flow = [0.0] * len(self.edges)
        self.flow: defaultdict[int | None, float] = defaultdict(float, {None: 1.0})
        for target in [None, *sorted(range(len(self.nodes)), key=lambda i: -self.nodes[i]["layer"])]:
            total = sum(abs(self.edges[i]["weight"]) for i in self.incoming[target]) or 1.0
            for i in self.incoming[target]:
                self.edge_flow[i] = self.flow[target] * abs(self.edges[i]["weight"]) / total
                self.flow[self.edges[i]["upstream"]] += self.edge_flow[i]

    def blocks(self) -> list[Block]:
        blocks = show_prediction(self.tokens, self.circuit["prediction"])
        blocks += [Note(note, caution=True) for note in self.circuit["notes"]]
        if self.edges:
            blocks += [self._graph(), self._seeds()]
        if self.circuit["firings"]:
            blocks += [self._firings(), Note(self._totals()), self._all_edges()]
        return blocks

    def _name(self, index: int) -> str:
        node = self.nodes[index]
        dest = token_at(self.tokens, node["dest"])
        if node["kind"] == "head":
            return f"head {node['layer']}.{node['head']} {dest}→{token_at(self.tokens, node['src'])}"
        if node["kind"] == "qk_offset":
            return "the head's own bias"
        kind = {"mlp": f"MLP {node['layer']}", "attn_bias": f"attention bias {node['layer']}", "embed": "embedding"}
        return f"{kind[node['kind']]} at {dest}"

    def _target(self) -> str:
        prediction = self.circuit["prediction"]
        if self.probe:
            return "the direction"
        versus = self.circuit["seeding"] == "linear" and prediction["contrast"]
        return name_options(prediction["answer"]) + (f" over {name_options(prediction['contrast'])}" if versus else "")

    def _seeds(self) -> Table:
        seeds = [self.edges[i] for i in self.incoming[None]]
        unit = "adds" if self.probe else "logits" if self.circuit["seeding"] == "linear" else "nats"
        rows = [
            [
                self._name(seed["upstream"]),
                number(self.nodes[seed["upstream"]]["attention"]),
                number(seed["weight"], "+.2f"),
            ]
            for seed in seeds[:_SEEDS]
        ]
        if rest := seeds[_SEEDS:]:
            rows.append([f"{len(rest)} more", "", number(sum(seed["weight"] for seed in rest), "+.2f")])
        return Table(["seed", "attention", unit], rows, f"What writes {self._target()}")

    def _firings(self) -> Table:
        firings = sorted(self.circuit["firings"], key=lambda firing: -self.flow[firing["node"]])[:_FIRINGS]
        rows = []
        for firing in sorted(firings, key=lambda firing: -self.nodes[firing["node"]]["layer"]):
            node = self.nodes[firing["node"]]
            what = [
                f"head {node['layer']}.{node['head']}: {number(node['attention'])}",
                f"{token_at(self.tokens, node['dest'])}→{token_at(self.tokens, node['src'])}",
            ]
            for side, name in _SIDES.items():
                edges = [self.edges[i] for i in self.incoming[firing["node"]] if self.edges[i]["side"] == side]
                causes = [f"{number(edge['weight'])} {self._name(edge['upstream'])}" for edge in edges[:_CAUSES]]
                if len(edges) > _CAUSES:
                    causes[-1] += f" (+{len(edges) - _CAUSES})"
                outcome = firing[side]
                causes = causes or ["not resolved" if outcome["after"] is None else "only signals at rival keys"]
                rows.append(
                    [what if side == "dest" else "", name, causes, number(outcome["after"]), number(outcome["control"])]
                )
        caption = (
            "Each cause is given with the attention that its signal accounts for; (+n) counts smaller ones. "
            "Without: the attention once that side's signals are removed. Random: once as many random channels "
            "of the same components are."
        )
        title = f"Why those heads attend where they do (the main {len(firings)} of {len(self.circuit['firings'])})"
        return Table(["attends", "side", "because of", "without", "random"], rows, title, caption)

    def _totals(self) -> str:
        heads = {(node["layer"], node["head"]) for node in self.nodes if node["kind"] == "head"}
        text = f"The whole circuit has {len(self.nodes)} nodes in {len(heads)} heads, and {len(self.edges)} edges."
        if control := self.circuit["control"]:
            text += (
                f" Removing a side's signals takes attention from {number(control['attention'])} to "
                f"{number(control['after'])} on average; random channels leave {number(control['control'])}"
            )
            ends = control["control_interval"]
            text += f" (95% interval {number(ends['low'])} to {number(ends['high'])})." if ends else "."
        return text

    def _all_edges(self) -> Fold:
        order = sorted(range(len(self.edges)), key=lambda i: -self.edge_flow[i])
        edges = [self.edges[i] for i in order if self.edges[i]["downstream"] is not None]
        rows = [
            [
                self._name(edge["upstream"]),
                self._name(edge["downstream"]),
                _SIDES[edge["side"]],
                number(edge["weight"], ".3f"),
                " ".join(map(str, edge["channels"])),
                number(edge["signal_norm"]),
            ]
            for edge in edges[:_LISTED_EDGES]
        ]
        count = f"All {len(edges)}" if len(rows) == len(edges) else f"The first {len(rows)} of {len(edges)}"
        return Fold(
            f"{count} edges into heads", [Table(["from", "to", "side", "weight", "channels", "signal norm"], rows)]
        )

    def _graph(self) -> Graph:
        # Grown from the answer by flow, so that everything drawn is connected to it.
        place: dict[int | None, int] = {None: 0}
        seeds, reachable = set(self.incoming[None]), list(self.incoming[None])
        while reachable and len(place) <= _DRAWN_NODES:
            best = max(reachable, key=lambda i: self.flow[self.edges[i]["upstream"]])
            reachable.remove(best)
            index = self.edges[best]["upstream"]
            if index not in place and (best in seeds or self.nodes[index]["kind"] not in ("attn_bias", "qk_offset")):
                place[index] = len(place)
                reachable += self.incoming[index]

        top = max(node["layer"] for node in self.nodes) + 1
        levels = ["embed", *(name for layer in range(top) for name in (f"layer {layer}", "")), "output"]
        label = "direction" if self.probe else name_options(self.circuit["prediction"]["answer"])
        nodes = [GraphNode(label, len(self.tokens) - 1, len(levels) - 1, "root", self._target())]
        nodes += [self._chip(index) for index in place if index is not None]
        shown = [i for i, edge in enumerate(self.edges) if edge["upstream"] in place and edge["downstream"] in place]
        strongest = max(self.edge_flow[i] for i in shown) or 1.0
        edges = []
        for i in shown:
            edge = self.edges[i]
            style = 2 if edge["downstream"] is None else list(_SIDES).index(edge["side"])
            target = self._target() if edge["downstream"] is None else self._name(edge["downstream"])
            tooltip = f"{self._name(edge['upstream'])} to {target}: {number(edge['weight'], '.3f')}"
            strength = (self.edge_flow[i] / strongest) ** 0.5
            edges.append(GraphEdge(place[edge["upstream"]], place[edge["downstream"]], strength, style, tooltip))
        caption = (
            f"Drawn: {len(place) - 1} of {len(self.nodes)} nodes, those that lead most strongly to the output. "
            "A head stands above the token it attends from, and names the one it attends to. Hover for weights."
        )
        return Graph(
            self.tokens, levels, nodes, edges, ["into a query", "into a key", "into the output"], caption=caption
        )

    def _chip(self, index: int) -> GraphNode:
        node, tooltip = self.nodes[index], self._name(index)
        layer, position = node["layer"], node["dest"]
        if node["kind"] == "head":
            label = f"{layer}.{node['head']}→{self.tokens[node['src']].strip(' ')}"
            return GraphNode(
                label, position, 2 * layer + 1, "strong", f"{tooltip}, attention {number(node['attention'])}"
            )
        label, level = {"embed": ("embed", 0), "mlp": (f"MLP {layer}", 2 * layer + 2)}.get(
            node["kind"], (f"bias {layer}", 2 * layer + 1)
        )
        return GraphNode(label, position, level, "plain", tooltip)
