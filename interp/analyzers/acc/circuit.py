"""The records that a circuit is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Side = Literal["dest", "src"]
SIDE_NAMES: dict[Side, str] = {"dest": "query", "src": "key"}


def other_side(side: Side) -> Side:
    return "src" if side == "dest" else "dest"


class Node(NamedTuple):
    """A head's message from `src` to `dest`, or what another kind of component wrote at `dest == src`."""

    layer: int
    kind: str
    """`head`, `mlp`, `attn_bias`, `embed` or `qk_offset`."""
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


def component_name(node: Mapping[str, Any]) -> str:
    """The part of the model behind a saved node, whatever its tokens."""
    layer = node["layer"]
    names = {"head": f"{layer}.{node['head']}", "mlp": f"MLP {layer}", "attn_bias": f"attention bias {layer}"}
    return names.get(node["kind"], "embedding" if node["kind"] == "embed" else "own bias")


def to_plain_graph(attention: dict[Node, float | None], edges: list[Edge], firings: list[Firing]) -> dict[str, Any]:
    """The circuit as it is saved: nodes in order of layer and position, referred to by index."""
    nodes = sorted(attention, key=lambda n: (n.layer, n.kind, n.head or 0, n.dest, n.src))
    index: dict[Node | None, int | None] = {None: None, **{node: i for i, node in enumerate(nodes)}}
    return {
        "nodes": [{**node._asdict(), "attention": attention[node]} for node in nodes],
        "edges": [
            {
                "upstream": index[edge.upstream],
                "downstream": index[edge.downstream],
                "side": edge.side,
                "weight": edge.weight,
                "channels": edge.channels,
                "signal_norm": edge.signal_norm,
                **edge.vectors,
            }
            for edge in edges
        ],
        "firings": [{**vars(firing), "node": index[firing.node]} for firing in firings],
    }
