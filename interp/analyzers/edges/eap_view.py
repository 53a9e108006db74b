"""Edge scores as a table beside exact ablations, a graph of the largest, and a map of their senders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.edges.graph import ARROW
from interp.analyzers.edges.replacements import replacement_label
from interp.errors import InterpError
from interp.report import Block, Graph, GraphEdge, GraphNode, Heatmap, Note, Table, Verdict, number, with_interval

_DRAWN = 40
_LINE_STYLES = {"q": 0, "k": 1}


class EAPResult(Result):
    """`scores[u][v]` estimates the change in the metric on ablating the edge `senders[u]` to `receivers[v]`."""

    def top(self, count: int) -> list[str]:
        """The names of the edges with the largest scores of either sign, for `Circuit` or `AblateEdges`."""
        if count < 0:
            raise InterpError(f"`top` takes a number of edges, not {count}.")
        return [f"{self['senders'][u]}{ARROW}{self['receivers'][v]}" for u, v in self._ranked()[:count]]

    def records(self) -> list[dict[str, Any]]:
        """One row for each edge, the largest first."""
        exact = {row["edge"]: row["exact"]["value"] for row in (*self["largest"], *self["control"]) if row["exact"]}
        senders, receivers, scores, errors = (
            self[key] for key in ("senders", "receivers", "scores", "standard_errors")
        )
        return [
            {
                "edge": (edge := f"{senders[u]}{ARROW}{receivers[v]}"),
                "sender": senders[u],
                "receiver": receivers[v],
                "score": scores[u][v],
                "standard_error": errors and errors[u][v],
                "exact": exact.get(edge),
            }
            for u, v in self._ranked()
        ]

    def findings(self) -> list[Block]:
        steps, metric = self.settings["steps"], metric_label(self.settings["metric"])
        method = "EAP" if steps == 1 else f"EAP-IG ({steps} steps)"
        summary = (
            f"{method} scored {len(self._ranked()):,} edges on {len(self.prompts)} prompt(s). The mean {metric} is "
            f"{number(self['full'], '+.3g')}, and {number(self['empty'], '+.3g')} with every edge "
            f"{replacement_label(self)}."
        )
        return [
            Note(summary),
            self._largest(metric),
            *self._check(),
            self._graph(),
            self._map(),
            *show_dropped(self["dropped"]),
        ]

    def _scores(self) -> NDArray[np.float64]:
        return np.array(self["scores"], dtype=float)

    def _ranked(self) -> list[list[int]]:
        scores = self._scores()
        exists = ~np.isnan(scores)
        return np.argwhere(exists)[np.argsort(-np.abs(scores[exists]), kind="stable")].tolist()

    def _largest(self, metric: str) -> Table:
        spec = "+.3f" if abs(self["largest"][0]["score"]["value"]) >= 0.05 else "+.1e"
        columns = {"estimate": "score"} | ({"exact": "exact"} if self.settings["verify"] else {})
        several = len(self.prompts) > 1

        def cell(estimate: Mapping[str, Any] | None) -> str:
            return with_interval(estimate, spec) if several or estimate is None else number(estimate["value"], spec)

        caption = f"The change in the {metric} when one edge is ablated{', with 95% intervals' * several}."
        if self.settings["steps"] > 1:
            caption += " EAP-IG averages the gradient between the two inputs, so it need not match one edge alone."
        rows = [[row["edge"], *(cell(row[key]) for key in columns.values())] for row in self["largest"]]
        return Table(["edge", *columns], rows, "Largest edges", caption)

    def _check(self) -> list[Block]:
        checked = [row for row in self["largest"] if row["exact"] is not None]
        if not checked:
            return [Verdict(None, "No estimate was checked against an exact ablation (verify=0).")]
        rows = []
        for name, group in (("largest", checked), ("random", self["control"])):
            if group:
                estimates, exact = np.array([[row["score"]["value"], row["exact"]["value"]] for row in group]).T
                sizes = (np.abs(estimates).mean(), np.abs(exact).mean(), np.abs(exact).max())
                agreed = int((np.sign(estimates) == np.sign(exact)).sum())
                rows.append([f"{len(group)} {name}", *(f"{size:.2g}" for size in sizes), f"{agreed} of {len(group)}"])
        columns = ["edges", "mean |estimate|", "mean |exact|", "largest |exact|", "same sign"]
        caption = "Each was ablated alone, on the same prompts. `faithfulness` scores the ranking as a whole."
        return [*self._verdict(checked), Table(columns, rows, "Exact ablations, beside random edges", caption)]

    def _verdict(self, checked: list[dict[str, Any]]) -> list[Block]:
        ours, random = ([abs(row["exact"]["value"]) for row in group] for group in (checked, self["control"]))
        if not random:
            return []
        reason = (
            f"Ablated exactly, the {len(ours)} largest edges move the metric by a median of {np.median(ours):.2g}, and "
            f"{len(random)} random ones by at most {max(random):.2g}."
        )
        return [Verdict(bool(np.median(ours) > max(random)), reason)]

    def _graph(self) -> Graph:
        scores, drawn = self._scores(), self._ranked()[:_DRAWN]
        layers, heads = self._shape()
        nodes: dict[GraphNode, int] = {}

        def node(name: str) -> int:
            kind, *numbers = name.split(".")
            if not numbers:
                found = GraphNode(name, heads, 0 if name == "embed" else 2 * layers + 1, "root")
            elif kind.startswith("mlp"):
                found = GraphNode(f"MLP {numbers[0]}", heads, 2 * int(numbers[0]) + 2)
            else:
                group = heads // sum(receiver.startswith("k.0.") for receiver in self["receivers"])
                layer, head = map(int, numbers)
                label = f"{layer}.{head}"
                if kind in "kv" and group > 1:  # read by several heads, so it is a node of its own
                    label, head = f"kv {label}", head * group
                found = GraphNode(label, head, 2 * layer + 1, "strong")
            return nodes.setdefault(found, len(nodes))

        largest, edges = float(np.nanmax(np.abs(scores))) or 1.0, []
        for u, v in drawn:
            sender, receiver, score = self["senders"][u], self["receivers"][v], scores[u, v]
            style, tooltip = _LINE_STYLES.get(receiver.partition(".")[0], 2), f"{sender}{ARROW}{receiver}: {score:+.3g}"
            edges.append(GraphEdge(node(sender), node(receiver), abs(score) / largest, style, tooltip))
        levels = ["", *(name for layer in range(layers) for name in (f"layer {layer}", "")), ""]
        legend = ["into a query", "into a key", "into a value, an MLP or the logits"]
        title = f"The {len(drawn)} largest edges"
        caption = "Heads run across. A line's width is the size of its score; hover over it for the sign."
        return Graph([*map(str, range(heads)), "MLP"], levels, list(nodes), edges, legend, title, caption)

    def _map(self) -> Heatmap:
        layers, heads = self._shape()
        grid = np.nansum(self._scores()[1:], axis=1).reshape(layers, heads + 1)
        return Heatmap(
            grid.tolist(),
            [*map(str, range(layers))],
            [*map(str, range(heads)), "MLP"],
            "layer",
            "Estimated effect of ablating each head and MLP",
            "The sum of the scores of its outgoing edges. Colours are scaled to the heads.",
            limit=float(np.abs(grid[:, :-1]).max()) or None,
        )

    def _shape(self) -> tuple[int, int]:
        layers = sum(name.startswith("mlp_out") for name in self["senders"])
        return layers, (len(self["senders"]) - 1) // layers - 1
