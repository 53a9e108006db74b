"""Grows a circuit from its seeds: explains each firing, then the firings that the explanation names."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.acc.circuit import (
    AttentionRow,
    CircuitFiring,
    CircuitNode,
    Edge,
    Firing,
    Node,
    RemovalEffect,
    SignalEdge,
    node_order,
)
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.analyzers.acc.removal import Quadrature, Removal, path_gradient, remove_until_below
from interp.analyzers.acc.sides import DestSide, Frame, Reader, SourceSide, signal_vectors
from interp.analyzers.acc.stream import Stream
from interp.errors import InterpError
from interp.progress import progress_bar


@dataclass
class Tracer:
    """Traces one prompt's circuit backward from its seeds."""

    stream: Stream
    threshold: Callable[[int, int], float]
    """Of the destination, and of how many keys it sees."""
    rule: Quadrature
    max_removals: int
    shuffles: Int[Tensor, "draw channel"]
    """Permutations of the channels, for the control."""
    frame: Frame | None
    """The frame of the signal vectors; None to record only their norms."""

    attention: dict[Node, float | None] = field(default_factory=dict)
    """Every node so far."""
    edges: list[Edge] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    waiting: defaultdict[tuple[int, int], list[Node]] = field(default_factory=lambda: defaultdict(list))
    """The firings that are yet to be explained, by layer and head."""

    def plant(self, seeds: Iterable[tuple[Node, float]]) -> None:
        for node, weight in seeds:
            self._add(Edge(node, None, "dest", weight))

    def explain_head(self, qk_circuit: QKCircuit) -> int:
        """Returns how many of its firings were waiting."""
        nodes = self.waiting.pop((qk_circuit.layer, qk_circuit.head), [])
        if nodes:
            reader = Reader(self.stream, qk_circuit)
            for node in nodes:
                self._explain(reader, node)
        return len(nodes)

    def rows(self) -> list[AttentionRow]:
        """The whole attention row of each head node."""
        places = sorted({(node.layer, node.head, node.dest) for node in self.attention if node.head is not None})
        return [AttentionRow(*place, self.stream.row(*place).tolist()) for place in places]

    def numbered(self) -> tuple[list[CircuitNode], list[SignalEdge], list[CircuitFiring]]:
        """Its nodes, edges and firings as they are saved."""
        index = {node: place for place, node in enumerate(sorted(self.attention, key=node_order))}
        edges = [
            SignalEdge(
                index[edge.upstream],
                None if edge.downstream is None else index[edge.downstream],
                edge.side,
                edge.weight,
                edge.channels,
                edge.signal_norm,
                edge.vectors.get("signal"),
                edge.vectors.get("partner"),
            )
            for edge in self.edges
        ]
        firings = [CircuitFiring(index[one.node], one.threshold, one.dest, one.src) for one in self.firings]
        return [CircuitNode(*node, self.attention[node]) for node in index], edges, firings

    def _add(self, edge: Edge) -> None:
        self.edges.append(edge)
        if (node := edge.upstream) in self.attention:
            return
        weight = self.attention[node] = self.stream.attention(node)
        if self.could_fire(node) and (weight or 0.0) >= self.threshold_at(node):
            assert node.head is not None
            self.waiting[node.layer, node.head].append(node)

    @staticmethod
    def could_fire(node: Node) -> bool:
        """A head of layer 0 has nothing upstream, and the first token nothing else to attend to."""
        return node.head is not None and node.layer > 0 and node.dest > 0

    def threshold_at(self, node: Node) -> float:
        return self.threshold(node.dest, self.stream.layers[node.layer].softmax(0).visible(node.dest + 1))

    def _explain(self, reader: Reader, node: Node) -> None:
        scores = reader.keys[: node.dest + 1] @ reader.queries[node.dest]
        self._check_scores(reader, scores, node)
        threshold, gradient = self.threshold_at(node), path_gradient(scores, node.src, self.rule, reader.softmax)
        outcomes = []
        for side in (DestSide(reader, node.dest), SourceSide(reader, node.dest, node.src)):
            ranking = side.ranking(gradient)
            most = min(self.max_removals - 1, ranking.numel())
            removal = remove_until_below(scores, node.src, threshold, ranking, side.effects, most, reader.softmax)
            if removal is None:
                outcomes.append(RemovalEffect(most, None, None))
                continue
            rivals_only = self._add_edges(reader, node, side, removal)
            control = self._control(reader, scores, node, side, removal)
            outcomes.append(RemovalEffect(len(removal.weights), removal.weights[-1], control, rivals_only))
        self.firings.append(Firing(node, threshold, *outcomes))

    def _add_edges(self, reader: Reader, node: Node, side: DestSide | SourceSide, removal: Removal) -> float:
        """One edge for each component among the removed candidates. Returns the drop that got none."""
        groups: defaultdict[int, list[tuple[int, float, float]]] = defaultdict(list)
        before: Any = [self.attention[node], *removal.weights]
        coordinates = side.coordinates(removal).tolist()
        d_head = self.stream.model.d_head
        for step, candidate in enumerate(removal.candidates.tolist()):
            component, channel = divmod(candidate, d_head)
            groups[component].append((channel, before[step] - before[step + 1], coordinates[step]))
        rivals_only = 0.0
        for component, members in groups.items():
            upstream = self.stream.node(component, node.layer, node.dest + 1, side.position)
            channels, drops, lengths = map(list, zip(*members, strict=True))
            if upstream.src > upstream.dest:
                rivals_only += sum(drops)
                continue
            vectors = signal_vectors(reader, side, component, upstream, channels, self.frame) if self.frame else {}
            self._add(Edge(upstream, node, side.name, sum(drops), channels, math.hypot(*lengths), vectors))
        return rivals_only

    def _control(
        self, reader: Reader, scores: Float[Tensor, "key"], node: Node, side: DestSide | SourceSide, removal: Removal
    ) -> float:
        channels = removal.candidates % self.shuffles.shape[1]
        random = removal.candidates - channels + self.shuffles[:, channels]
        removed = side.effects(random.flatten()).view(*random.shape, -1).sum(1)
        return float(reader.softmax(scores - removed)[:, node.src].mean())

    def _check_scores(self, reader: Reader, scores: Float[Tensor, "key"], node: Node) -> None:
        ours, theirs = float(reader.softmax(scores)[node.src]), self.attention[node] or 0.0
        rounding = torch.finfo(self.stream.precision).eps * float(scores.abs().max())
        if abs(ours - theirs) > 1e-2 + rounding:
            raise InterpError(
                f"Head {node.layer}.{node.head} attends with weight {theirs:.3f}, but its queries and keys give "
                f"{ours:.3f}. Its attention has a mask or a bias that its family does not declare."
            )


@torch.inference_mode()
def grow(tracers: Sequence[Tracer]) -> None:
    """Edges only point up, so going down the layers meets all of a head's firings together, in every prompt."""
    with progress_bar(None, "acc", " firings") as bar:
        while waiting := [head for tracer in tracers for head in tracer.waiting]:
            qk_circuit = tracers[0].stream.batch.qk_circuit(*max(waiting))
            bar.set_postfix_str(f"layer {qk_circuit.layer}, down to 1", refresh=False)
            for tracer in tracers:
                bar.update(tracer.explain_head(qk_circuit))
