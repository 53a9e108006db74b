"""The records of a circuit: as the tracer grows it, and as it is saved, with nodes referred to by index."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from interp.analyzers.base.predictions import ExplainedPrediction
from interp.stats import Estimate, Floats
from interp.store import Omittable

Side = Literal["dest", "src"]
SIDE_NAMES: dict[Side, str] = {"dest": "query", "src": "key"}


def other_side(side: Side) -> Side:
    return "src" if side == "dest" else "dest"


class Node(NamedTuple):
    """A head's message from `src` to `dest`, or what another kind of component wrote at `dest == src`."""

    layer: int
    kind: str
    """`head`, `mlp`, `mixer` (one without heads), `attn_bias`, `embed` or `qk_offset`."""
    head: int | None
    dest: int
    src: int


@dataclass(frozen=True)
class Edge:
    """A connection from an upstream component into a head's query or key, or into the output."""

    upstream: Node
    downstream: Node | None
    """None for a seed, whose weight is in logits or nats rather than in attention."""
    side: Side
    weight: float
    channels: list[int] = field(default_factory=list)
    signal_norm: float | None = None
    vectors: dict[str, list[float]] = field(default_factory=dict)
    """`signal` and `partner`, when they were asked for."""


@dataclass(frozen=True)
class RemovalEffect:
    """What removing one side's signals did to a firing's attention weight."""

    removals: int
    """How many it took, or else how many were tried."""
    after: float | None
    """None when the weight stayed at or above the threshold up to the limit of removals."""
    control: float | None
    """The weight after removing as many channels, of the same components, chosen at random."""
    rivals_only: float = 0.0
    """The drop due to heads that act only on later keys than the source. They get no edge."""


@dataclass(frozen=True)
class Firing:
    """An attention weight above the threshold, with the removals that explain it."""

    node: Node
    threshold: float
    dest: RemovalEffect
    src: RemovalEffect


@dataclass(frozen=True)
class CircuitNode:
    """A saved `Node`, with its attention weight if it is a head's."""

    layer: int
    kind: str
    head: int | None
    dest: int
    src: int
    attention: float | None
    share: Omittable[float] = None
    """In a merged graph, how many of the circuits have it."""

    @property
    def node(self) -> Node:
        return Node(self.layer, self.kind, self.head, self.dest, self.src)

    @property
    def component(self) -> str:
        """The part of the model behind it, whatever its tokens."""
        layer = self.layer
        names = {"head": f"{layer}.{self.head}", "mlp": f"MLP {layer}", "attn_bias": f"attention bias {layer}"}
        names["mixer"] = f"mixer {layer}"
        return names.get(self.kind, "embedding" if self.kind == "embed" else "own bias")


@dataclass(frozen=True)
class CircuitEdge:
    """A saved `Edge`."""

    upstream: int
    downstream: int | None
    side: Side
    weight: float
    channels: list[int]
    _: KW_ONLY
    share: Omittable[float] = None


@dataclass(frozen=True)
class SignalEdge(CircuitEdge):
    """An edge of one prompt's circuit, with its signal."""

    signal_norm: float | None
    signal: Omittable[list[float]] = None
    partner: Omittable[list[float]] = None


@dataclass(frozen=True)
class CircuitFiring:
    """A saved `Firing`."""

    node: int
    threshold: float
    dest: RemovalEffect
    src: RemovalEffect

    def removal(self, side: Side) -> RemovalEffect:
        return self.dest if side == "dest" else self.src


@dataclass(frozen=True)
class AttentionRow:
    """A head's attention from one destination to every source."""

    layer: int
    head: int
    dest: int
    weights: list[float]


@dataclass(frozen=True)
class RemovalSummary:
    """Mean attention over the solved sides: as it is, without the signals, and without random channels."""

    attention: float
    after: float
    control: Estimate
    sides: int


@dataclass(frozen=True, kw_only=True)
class CircuitGraph:
    """Nodes and edges. Flows only choose what to show or study first, and are no part of the method."""

    nodes: list[CircuitNode]
    edges: Sequence[CircuitEdge]

    @cached_property
    def incoming(self) -> dict[int | None, list[int]]:
        """The indexes of the edges into each node, heaviest first. The seeds are under None."""
        into: dict[int | None, list[int]] = {node: [] for node in [None, *range(len(self.nodes))]}
        for index, edge in sorted(enumerate(self.edges), key=lambda item: -item[1].weight):
            into[edge.downstream].append(index)
        return into

    @cached_property
    def flows(self) -> list[float]:
        """For each edge. A unit starts at the answer, and is divided among each node's incoming edges by weight."""
        edges, flow = self.edges, [0.0] * len(self.edges)
        held: defaultdict[int | None, float] = defaultdict(float, {None: 1.0})
        for target in [None, *sorted(range(len(self.nodes)), key=lambda i: -self.nodes[i].layer)]:
            total = sum(abs(edges[i].weight) for i in self.incoming[target]) or 1.0
            for i in self.incoming[target]:
                flow[i] = held[target] * abs(edges[i].weight) / total
                held[edges[i].upstream] += flow[i]
        return flow

    def main_edges(self) -> list[int]:
        inner = (index for index, edge in enumerate(self.edges) if edge.downstream is not None)
        return sorted(inner, key=lambda index: -self.flows[index])

    def main_firings(self) -> list[int]:
        nodes = [node for node, edges in self.incoming.items() if node is not None and edges]
        return sorted(nodes, key=lambda node: -sum(self.flows[i] for i in self.incoming[node]))


@dataclass(frozen=True, kw_only=True)
class PromptCircuit(CircuitGraph):
    """The circuit that ACC++ traced for one prompt."""

    edges: Sequence[SignalEdge]
    token_ids: list[int]
    prediction: ExplainedPrediction
    seeding: str
    directed: bool = False
    """Whether it starts from a vector of the user's."""
    seed_total: float
    firings: list[CircuitFiring]
    rows: list[AttentionRow]
    control: RemovalSummary | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class MergedCircuit(CircuitGraph):
    """Many circuits as one graph, whose nodes' `dest` and `src` index `roles`."""

    roles: list[str]


def node_order(node: Node) -> tuple[int, str, int, int, int]:
    """Nodes are saved in order of layer and position."""
    return node.layer, node.kind, node.head or 0, node.dest, node.src


def head_counts(circuits: Iterable[CircuitGraph]) -> Counter[tuple[int, int]]:
    """How many of the circuits hold each `(layer, head)`, however often it fires in them."""
    counts: Counter[tuple[int, int]] = Counter()
    for circuit in circuits:
        counts.update(sorted({(node.layer, node.head) for node in circuit.nodes if node.head is not None}))
    return counts


def head_shares(circuits: Sequence[CircuitGraph], shape: tuple[int, int]) -> Floats:
    """The same as a share of the circuits, `[layer, head]`."""
    shares = np.zeros(shape)
    for head, count in head_counts(circuits).items():
        shares[head] = count / len(circuits)
    return shares
