"""The result of `graph`: its report, its table, its nodes as edits, and its export."""

import json
import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from interp.analyzers.base.predictions import list_predictions, prompt_folds
from interp.analyzers.base.result import Result
from interp.analyzers.graph.edits import NodeEdit
from interp.analyzers.graph.export import viewer_json
from interp.analyzers.graph.findings import UNITS, GraphFindings, PromptGraph, ranked_nodes
from interp.analyzers.graph.picture import explorer
from interp.analyzers.graph.view import GraphView, beats_controls
from interp.errors import InterpError
from interp.report import Block, Note, Verdict
from interp.store.outputs import write_output

_SHOWN_PROMPTS = 24
_COLUMNS = ("kind", "layer", "position", "index", "activation", "attribution")


class GraphResult(Result[GraphFindings]):
    """`graphs[prompt]` has `tokens`, `nodes` and `edges`; `to_frame()` has one row for each node."""

    def top(self, count: int = 30, prompt: int = 0) -> list[int]:
        """The indexes of the nodes that raise the logit most, without those at an attention sink."""
        graph = self._graph(prompt)
        return ranked_nodes(graph.nodes, graph.sinks)[:count]

    def ablate(self, nodes: int | Iterable[int], **options: Any) -> NodeEdit:
        """`with model.edit(result.ablate(result.top(30))):` zeroes them. The options are those of `scale`."""
        return self.scale(nodes, 0.0, **options)

    def scale(
        self,
        nodes: int | Iterable[int],
        factor: float,
        *,
        prompt: int = 0,
        everywhere: bool = False,
        transcoders: Any = None,
        check_model: bool = True,
    ) -> NodeEdit:
        """Multiplies each node's activation at its own position, or `everywhere`. Features need their `transcoders`."""
        graph, given = self._graph(prompt), list(nodes) if isinstance(nodes, Iterable) else [nodes]
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise InterpError(f"`factor` is a number, such as 0 to ablate or 2 to double, not {factor!r}.")
        editable = UNITS if self.settings.get("transcoders") else (*UNITS, "error")
        if not given:
            raise InterpError("No node was given to edit. `result.top(30)` lists those that raise the logit most.")
        for index in given:
            if not isinstance(index, Integral) or not 0 <= int(index) < len(graph.nodes):
                raise InterpError(f"This graph has the nodes 0 to {len(graph.nodes) - 1}, not {index!r}.")
            if (kind := graph.nodes[int(index)].kind) not in editable:
                raise InterpError(f"Node {index} is of the kind {kind!r}, which is no activation that could be edited.")
        chosen = [graph.nodes[index] for index in given]
        return NodeEdit(chosen, factor, everywhere, transcoders, self.model if check_model else None)

    def export(self, path: str | os.PathLike[str], prompt: int = 0, *, scan: str | None = None) -> Path:
        """Write one graph for the viewer of circuit-tracer and Neuronpedia. `scan` names its dictionaries there."""
        if not (graph := self._graph(prompt)).edges:
            raise InterpError("This graph has no edges to export. Trace it with edges=True.")
        document = viewer_json(graph, Path(path).stem, scan or str(self.model["name"]).rpartition("/")[2])
        return write_output(path, json.dumps(document, allow_nan=False))

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": prompt, "node": index, **{name: getattr(node, name) for name in _COLUMNS}}
            | {"token": graph.token_texts[node.position], "promotes": node.promotes}
            for prompt, graph in enumerate(self.found.graphs)
            for index, node in enumerate(graph.nodes)
        ]

    def findings(self) -> list[Block]:
        graphs = self.found.graphs
        first, *others = map(GraphView, graphs[:_SHOWN_PROMPTS])
        if not others:
            shown = [*first.summary(), *explorer(graphs)]
            return [first.verdict().showing(*shown), *shown, *first.details()]
        checked = [beats for beats in map(beats_controls, graphs) if beats is not None]
        count = f"{sum(checked)} of {len(checked)} graphs"
        reason = f"Zeroing the top nodes does more than zeroing random or the most active ones in {count}."
        prompts = [{"tokens": one.token_texts} for one in graphs]
        own = [[Note(view.verdict().text), *view.summary(), *view.details()] for view in (first, *others)]
        return [
            Verdict(2 * sum(checked) > len(checked), reason) if checked else first.verdict(),
            list_predictions(prompts, [one.prediction for one in graphs]),
            *explorer(graphs[:_SHOWN_PROMPTS]),
            *prompt_folds(prompts[: len(own)], own.__getitem__),
        ]

    def _graph(self, prompt: int) -> PromptGraph:
        count = len(self.found.graphs)
        if not isinstance(prompt, int) or not -count <= prompt < count:
            raise InterpError(f"This result has the graphs of prompts 0 to {count - 1}, not of {prompt!r}.")
        return self.found.graphs[prompt]
