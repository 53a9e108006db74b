"""Edge scores as a table beside exact ablations, a graph of the largest, and a map of their senders."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.layer_map import layer_map
from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.edges.ablation_runs import AblationFindings
from interp.analyzers.edges.graph import ARROW
from interp.errors import InterpError, counted
from interp.report import Block, Graph, GraphEdge, GraphNode, Heatmap, Note, Table, Verdict, number, with_interval
from interp.stats import Estimate, Floats

_DRAWN = 40
_BRANCHES = {"attn": "mixer", "mlp": "mlp", "extra": "extra"}
_LINE_STYLES = {"q": 0, "k": 1}


@dataclass(frozen=True)
class ScoredEdge:
    """An edge's estimated change in the metric, and the exact one if it was ablated alone."""

    edge: str
    score: Estimate
    exact: Estimate | None


@dataclass(frozen=True, kw_only=True)
class EAPFindings(AblationFindings):
    axes: list[str]
    senders: list[str]
    receivers: list[str]
    scores: Floats
    """`[sender, receiver]`, and NaN where there is no edge."""
    standard_errors: Floats | None
    largest: list[ScoredEdge]
    control: list[ScoredEdge]
    """Random edges."""


class EAPResult(Result[EAPFindings]):
    """`scores[u][v]` estimates the change in the metric on ablating the edge `senders[u]` to `receivers[v]`."""

    def top(self, count: int) -> list[str]:
        """The names of the edges with the largest scores of either sign, for `Circuit` or `AblateEdges`."""
        if count < 0:
            raise InterpError(f"`top` takes a number of edges, not {count}.")
        return [f"{self.found.senders[u]}{ARROW}{self.found.receivers[v]}" for u, v in self._ranked()[:count]]

    def records(self) -> list[dict[str, Any]]:
        """One row for each edge, the largest first."""
        exact = {row.edge: row.exact.value for row in (*self.found.largest, *self.found.control) if row.exact}
        senders, receivers = self.found.senders, self.found.receivers
        scores, errors = self.found.scores, self.found.standard_errors
        return [
            {
                "edge": (edge := f"{senders[u]}{ARROW}{receivers[v]}"),
                "sender": senders[u],
                "receiver": receivers[v],
                "score": float(scores[u, v]),
                "standard_error": None if errors is None else float(errors[u, v]),
                "exact": exact.get(edge),
            }
            for u, v in self._ranked()
        ]

    def findings(self) -> list[Block]:
        steps, metric = self.settings["steps"], metric_label(self.settings["metric"])
        method = "EAP" if steps == 1 else f"EAP-IG ({steps} steps)"
        summary = (
            f"{method} scored {len(self._ranked()):,} edges on {counted(len(self.prompts), 'prompt')}. The mean "
            f"{metric} is {number(self.found.full, '+.3g')}, and {number(self.found.empty, '+.3g')} with every edge "
            f"{self.found.replaced_by(self.settings['replacement'])}."
        )
        return [
            Note(summary),
            self._largest(metric),
            *self._check(),
            self._graph(),
            self._map(),
            *show_dropped(self.found.dropped),
        ]

    def _ranked(self) -> list[list[int]]:
        scores = self.found.scores
        exists = ~np.isnan(scores)
        return np.argwhere(exists)[np.argsort(-np.abs(scores[exists]), kind="stable")].tolist()

    def _largest(self, metric: str) -> Table:
        spec = "+.3f" if abs(self.found.largest[0].score.value) >= 0.05 else "+.1e"

        several = len(self.prompts) > 1

        def cell(estimate: Estimate) -> str:
            return with_interval(estimate, spec) if several else number(estimate.value, spec)

        caption = f"The change in the {metric} when one edge is ablated{', with 95% intervals' * several}."
        if self.settings["steps"] > 1:
            caption += " EAP-IG averages the gradient between the two inputs, so it need not match one edge alone."
        rows = [
            {"edge": row.edge, "estimate": cell(row.score), "exact": cell(row.exact) if row.exact else None}
            for row in self.found.largest
        ]
        return Table.of(rows, "Largest edges", caption)

    def _check(self) -> list[Block]:
        largest, random = (
            np.array([[row.score.value, row.exact.value] for row in group if row.exact])
            for group in (self.found.largest[: self.settings["verify"]], self.found.control)  # one may be in both
        )
        if not len(largest):
            return [Verdict(None, "No estimate was checked against an exact ablation (verify=0).")]
        rows = [
            {
                "edges": f"{len(group)} {name}",
                "mean |estimate|": f"{np.abs(group[:, 0]).mean():.2g}",
                "mean |exact|": f"{np.abs(group[:, 1]).mean():.2g}",
                "largest |exact|": f"{np.abs(group[:, 1]).max():.2g}",
                "same sign": f"{(np.sign(group[:, 0]) == np.sign(group[:, 1])).sum()} of {len(group)}",
            }
            for name, group in (("largest", largest), ("random", random))
            if len(group)
        ]
        caption = "Each was ablated alone, on the same prompts. `faithfulness` scores the ranking as a whole."
        table = Table.of(rows, "Exact ablations, beside random edges", caption)
        if not len(random):
            return [Verdict(None, "Every edge is among the largest, so there are no random ones to compare."), table]
        ours, theirs = np.median(np.abs(largest[:, 1])), np.abs(random[:, 1]).max()
        reason = (
            f"Ablated exactly, the {len(largest)} largest edges, led by {self.found.largest[0].edge}, move the "
            f"{metric_label(self.settings['metric'])} by a median of {ours:.2g}, and "
            f"{len(random)} random ones by at most {theirs:.2g}."
        )
        return [Verdict(bool(ours > theirs), reason), table]

    def _graph(self) -> Graph:
        scores, drawn = self.found.scores, self._ranked()[:_DRAWN]
        layers, heads = self._shape()
        nodes: dict[GraphNode, int] = {}

        def node(name: str) -> int:
            kind, *numbers = name.split(".")
            if not numbers:
                found = GraphNode(name, heads, 0 if name == "embed" else 2 * layers + 1, "root")
            elif kind.startswith("mlp"):
                found = GraphNode(f"MLP {numbers[0]}", heads, 2 * int(numbers[0]) + 2)
            elif len(numbers) == 1:
                branch, layer = _BRANCHES[kind.partition("_")[0]], int(numbers[0])
                found = GraphNode(
                    f"{branch} {layer}", *((heads, 2 * layer + 1) if branch == "mixer" else (0, 2 * layer + 2))
                )
            else:
                layer, head = map(int, numbers)
                group = heads // max(sum(one.startswith(f"k.{layer}.") for one in self.found.receivers), 1)
                label = f"{layer}.{head}"
                if kind in "kv" and group > 1:  # read by several heads, so it is a node of its own
                    label, head = f"kv {label}", head * group
                found = GraphNode(label, head, 2 * layer + 1, "strong")
            return nodes.setdefault(found, len(nodes))

        largest, edges = float(np.nanmax(np.abs(scores))) or 1.0, []
        for u, v in drawn:
            sender, receiver, score = self.found.senders[u], self.found.receivers[v], scores[u, v]
            style, tooltip = _LINE_STYLES.get(receiver.partition(".")[0], 2), f"{sender}{ARROW}{receiver}: {score:+.3g}"
            edges.append(GraphEdge(node(sender), node(receiver), abs(score) / largest, style, tooltip))
        levels = ["", *(name for layer in range(layers) for name in (f"layer {layer}", "")), ""]
        legend = ["into a query", "into a key", "into a value, an MLP or the logits"]
        title = f"The {len(drawn)} largest edges"
        caption = "Heads run across. A line's width is the size of its score; hover over it for the sign."
        return Graph([*map(str, range(heads)), "MLP"], levels, list(nodes), edges, legend, title, caption)

    def _map(self) -> Heatmap:
        cells = {}
        for name, total in zip(self.found.senders[1:], np.nansum(self.found.scores[1:], axis=1), strict=True):
            kind, layer, *head = name.split(".")
            cells[int(layer), int(head[0]) if head else _BRANCHES[kind.partition("_")[0]]] = float(total)
        caption = "The sum of the scores of its outgoing edges. Colours are scaled to the heads."
        return layer_map(
            cells,
            "Estimated effect of ablating each head and MLP",
            caption,
            scaled_to_heads=True,
            unit="estimated change",
        )

    def _shape(self) -> tuple[int, int]:
        numbers = [[*map(int, name.split(".")[1:])] for name in self.found.senders[1:]]
        return numbers[-1][0] + 1, max((own[1] + 1 for own in numbers if own[1:]), default=0)
