"""Grows circuits from their seeds: explains each firing, then the firings that the explanation names."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from interp.analyzers.acc.removal import Firings, Quadrature, Removal, random_removals, remove_until_below, working_set
from interp.analyzers.acc.sides import DestSide, Frame, Reader, SourceSide, signal_vectors
from interp.analyzers.acc.stream import Stream, TracedBatch
from interp.engine import slices, trim_heap
from interp.errors import InterpError
from interp.progress import progress_bar


@dataclass
class GrowingCircuit:
    """One prompt's circuit so far."""

    stream: Stream
    threshold: Callable[[int, int], float]
    """Of the destination, and of how many keys it sees."""
    named: Mapping[Node, float] = field(default_factory=dict)
    """Firings that the user asked for, with their weights. They are explained however weak they are."""
    depth: int | None = None
    distances: dict[Node | None, int] = field(default_factory=lambda: {None: 0})
    """The fewest edges from each node to the output."""
    attention: dict[Node, float | None] = field(default_factory=dict)
    """Every node."""
    edges: list[Edge] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    waiting: defaultdict[tuple[int, int], list[Node]] = field(default_factory=lambda: defaultdict(list))
    """The firings that are yet to be explained, by layer and head."""

    def add_node(self, node: Node, attention: float) -> None:
        self.attention[node] = None if node.head is None else attention
        if self.depth is None or self.distances[node] <= self.depth:
            self._queue(node)

    def add_edge(self, edge: Edge) -> None:
        self.edges.append(edge)
        before, now = self.distances.get(edge.upstream, math.inf), self.distances[edge.downstream] + 1
        if now < before:
            self.distances[edge.upstream] = now
            if edge.upstream in self.attention and self.depth is not None and now <= self.depth < before:
                self._queue(edge.upstream)

    def _queue(self, node: Node) -> None:
        if self.could_fire(node) and (self.attention[node] or 0.0) >= self.threshold_at(node):
            assert node.head is not None
            self.waiting[node.layer, node.head].append(node)

    @staticmethod
    def could_fire(node: Node) -> bool:
        """A head of layer 0 has nothing upstream, and the first token nothing else to attend to."""
        return node.head is not None and node.layer > 0 and node.dest > 0

    def threshold_at(self, node: Node) -> float:
        usual = self.threshold(node.dest, self.stream.batch.layers[node.layer].softmax(0).visible(node.dest + 1))
        return usual if self.named.get(node, usual) >= usual else self.named[node] / 2

    def rows(self) -> list[AttentionRow]:
        """The whole attention row of each head node."""
        places = sorted({(node.layer, node.head, node.dest) for node in self.attention if node.head is not None})
        return [AttentionRow(*place, row) for place, row in zip(places, self.stream.rows(places), strict=True)]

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


@dataclass(frozen=True)
class Tracer:
    """Traces the circuits of a batch backward from their seeds."""

    batch: TracedBatch
    circuits: Sequence[GrowingCircuit]
    rule: Quadrature
    max_removals: int
    shuffles: Int[Tensor, "channel draw"]
    """Permutations of the channels, for the control."""
    frame: Frame | None
    """The frame of the signal vectors; None to record only their norms."""

    @torch.inference_mode()
    def grow(self, seeds: Iterable[tuple[int, Node, float]]) -> None:
        """From each seed's prompt, node and weight. Edges only point up, so going down the layers meets all of a
        head's firings together, in every prompt."""
        self._add([(row, Edge(node, None, "dest", weight)) for row, node, weight in seeds])
        with progress_bar(None, "acc", " firings") as bar:
            while head := max((head for circuit in self.circuits for head in circuit.waiting), default=None):
                bar.set_postfix_str(f"layer {head[0]}, down to 1", refresh=False)
                nodes = {row: one.waiting.pop(head) for row, one in enumerate(self.circuits) if head in one.waiting}
                reader, most = (
                    Reader(self.batch, self.batch.qk_circuit(*head), list(nodes)),
                    max(map(len, nodes.values())),
                )
                each = 32 * len(nodes) * self.batch.width * (reader.heads + len(self.rule.weights))
                for some in slices(most, working_set(each, most)):
                    if self.batch.is_large:
                        trim_heap()
                    self._explain(reader, list(nodes.values()), range(most)[some])
                bar.update(sum(map(len, nodes.values())))
                del reader  # before the next is made
                if self.batch.is_large:
                    trim_heap()

    def _add(self, edges: list[tuple[int, Edge]]) -> None:
        """Each with its prompt."""
        for row, edge in edges:
            self.circuits[row].add_edge(edge)
        batch = self.batch
        new = {(row, edge.upstream): None for row, edge in edges if edge.upstream not in self.circuits[row].attention}
        places = [(node.layer * batch.n_heads + (node.head or 0), row, node.dest, node.src) for row, node in new]
        weights = batch.patterns.weights(*batch.indexes(*zip(*places, strict=True))).tolist() if new else []
        for (row, node), weight in zip(new, weights, strict=True):
            self.circuits[row].add_node(node, weight)

    def _explain(self, reader: Reader, waiting: list[list[Node]], turns: range) -> None:
        """These firings of each of the reader's prompts. One that has fewer repeats its first, which is not solved."""
        grid = [[nodes[turn if turn < len(nodes) else 0] for turn in turns] for nodes in waiting]
        real = {
            prompt * len(turns) + place: (prompt, self.circuits[row], nodes[turn])
            for prompt, (row, nodes) in enumerate(zip(reader.prompts, waiting, strict=True))
            for place, turn in enumerate(turns)
            if turn < len(nodes)
        }
        dests, sources = self.batch.indexes(
            [[n.dest for n in row] for row in grid], [[n.src for n in row] for row in grid]
        )
        mixing = self.batch.mixing(reader.heads, reader.rows, dests)
        reader.check(dests, mixing)
        queries = reader.queries.gather(1, dests[..., None].expand(-1, -1, reader.queries.shape[2]))
        firings = Firings(dests, sources, queries @ reader.keys.mT, reader.softmax, self.rule)
        largest = firings.scores.abs().masked_fill_(firings.later, 0).amax(1)
        found = torch.stack([firings.attention, largest, self._on_hidden_keys(reader, firings)], dim=1).tolist()
        goals = {}
        for index, (_, circuit, node) in real.items():
            self._check_scores(node, circuit.attention[node] or 0.0, *found[index])
            candidates = (reader.heads * (node.dest + 1) + len(reader.other_keys)) * len(self.shuffles)
            goals[index] = circuit.threshold_at(node), min(self.max_removals - 1, candidates)

        sides: list[DestSide | SourceSide] = [DestSide(reader, firings, mixing), SourceSide(reader, firings)]
        removals = [remove_until_below(firings, side, goals) for side in sides]
        random = [random_removals(firings, *both, self.shuffles) for both in zip(sides, removals, strict=True)]
        controls = firings.weights(torch.cat(random, dim=1)).unflatten(1, (len(sides), -1)).mean(2).tolist()
        edges = []
        for index, (prompt, circuit, node) in real.items():
            outcomes = []
            for side, removed, control in zip(sides, removals, controls[index], strict=True):
                if (removal := removed.get(index)) is None:
                    outcomes.append(RemovalEffect(goals[index][1], None, None))
                    continue
                own, rivals_only = self._edges(reader, prompt, index, node, side, removal)
                outcomes.append(RemovalEffect(len(removal.weights), removal.weights[-1], control, rivals_only))
                edges += [(circuit.stream.row, edge) for edge in own]
            circuit.firings.append(Firing(node, goals[index][0], *outcomes))
        self._add(edges)

    def _edges(
        self, reader: Reader, prompt: int, index: int, node: Node, side: DestSide | SourceSide, removal: Removal
    ) -> tuple[list[Edge], float]:
        """One edge for each component among the removed candidates, and the drop that got none."""
        circuit = self.circuits[reader.prompts[prompt]]
        groups: defaultdict[int, list[tuple[int, float, float]]] = defaultdict(list)
        before: Any = [circuit.attention[node], *removal.weights]
        for step, component in enumerate(removal.components):
            groups[component].append(
                (removal.channels[step], before[step] - before[step + 1], removal.coordinates[step])
            )
        parts: Any = side.parts(*self.batch.indexes([index] * len(groups), list(groups))) if self.frame else groups
        edges, rivals_only = [], 0.0
        for (component, members), part in zip(groups.items(), parts, strict=True):
            upstream = circuit.stream.node(component, node.layer, node.dest if side.name == "dest" else node.src)
            channels, drops, lengths = map(list, zip(*members, strict=True))
            if upstream.src > upstream.dest or not self.batch.exists(upstream):
                rivals_only += sum(drops)
                continue
            vectors = (
                signal_vectors(reader, prompt, side.name, part, upstream, channels, self.frame) if self.frame else {}
            )
            edges.append(Edge(upstream, node, side.name, sum(drops), channels, math.hypot(*lengths), vectors))
        return edges, rivals_only

    def _on_hidden_keys(self, reader: Reader, firings: Firings) -> Float[Tensor, "firing"]:
        """The weight that our softmax gives to keys which the model's mask hides, or the reverse."""
        batch, head = self.batch, reader.qk_circuit.layer * self.batch.n_heads + reader.qk_circuit.head
        prompts, keys = (
            batch.indexes(reader.prompts)[0][firings.owners, None],
            torch.arange(batch.width, device=batch.device),
        )
        theirs = batch.patterns.weights(torch.full_like(prompts, head), prompts, firings.dests[:, None], keys)
        ours = firings.pattern
        return (ours + theirs).masked_fill_((ours != 0) & (theirs != 0), 0).sum(1)

    def _check_scores(self, node: Node, theirs: float, ours: float, largest_score: float, hidden: float) -> None:
        exact = torch.finfo(self.batch.precision).eps < 1e-6
        if abs(ours - theirs) > 1e-2 + torch.finfo(self.batch.precision).eps * largest_score or (
            exact and hidden > 1e-9
        ):
            raise InterpError(
                f"Head {node.layer}.{node.head} attends with weight {theirs:.3f}, but its queries and keys give "
                f"{ours:.3f}. Its attention has a mask or a bias that its family does not declare."
            )
