"""One graph for a task: many circuits merged by the role of each token."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from interp.analyzers.acc.circuit import CircuitEdge, CircuitGraph, CircuitNode, MergedCircuit, Node, Side, node_order
from interp.analyzers.counterfactual.pairs import Pair
from interp.analyzers.counterfactual.templates import moved_role
from interp.engine import Answers, Tokenized

_OTHER = "other"


def roles_of(prompts: Sequence[Tokenized], answers: Sequence[Answers] | None = None) -> list[list[str]]:
    """Each token's span, the narrowest if several hold it. Without spans, prompts that line up go by position."""
    pairs = [Pair(i, prompt, None, answers[i] if answers else Answers([], [])) for i, prompt in enumerate(prompts)]
    if not any(prompt.spans for prompt in prompts) and len(set(map(len, prompts))) == 1 and not moved_role(pairs):
        return [[f"[{position}]" for position in range(len(prompt))] for prompt in prompts]
    found = []
    for prompt in prompts:
        roles = [_OTHER] * len(prompt)
        roles[0], roles[-1] = "first", "END"
        for name, positions in sorted(prompt.spans.items(), key=lambda item: -len(item[1])):
            for position in positions:
                roles[position] = name
        found.append(roles)
    return found


def merge(circuits: Sequence[CircuitGraph], roles: Sequence[Sequence[str]], min_share: float) -> MergedCircuit:
    """Joins the circuits by role. Rare edges are dropped, with whatever led only to them.

    An edge's weight is its mean over all the circuits, 0 where it is absent, and a node's attention its mean where it
    is present.
    """
    columns = _columns(roles)
    attention: defaultdict[Node, list[float]] = defaultdict(list)
    weights: defaultdict[Any, float] = defaultdict(float)
    channels: defaultdict[Any, Counter[int]] = defaultdict(Counter)
    seen: Counter[Any] = Counter()
    for circuit, own in zip(circuits, roles, strict=True):
        nodes = [
            Node(n.layer, n.kind, n.head, columns.index(own[n.dest]), columns.index(own[n.src])) for n in circuit.nodes
        ]
        for node, saved in zip(nodes, circuit.nodes, strict=True):
            attention[node] += [] if saved.attention is None else [saved.attention]
        used: defaultdict[Any, set[int]] = defaultdict(set)
        for edge in circuit.edges:
            key = (nodes[edge.upstream], None if edge.downstream is None else nodes[edge.downstream], edge.side)
            weights[key] += edge.weight / len(circuits)
            used[key].update(edge.channels)
        seen.update([*set(nodes), *used])
        for key, found in used.items():
            channels[key].update(found)

    kept: dict[Node | None, None] = {None: None}
    edges = []
    for key in sorted(weights, key=lambda key: -float("inf") if key[1] is None else -key[1].layer):
        if key[1] in kept and seen[key] >= min_share * len(circuits):
            kept[key[0]] = None
            edges.append(key)
    nodes = sorted(filter(None, kept), key=node_order)
    index: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}

    def merged_edge(key: tuple[Node, Node | None, Side]) -> CircuitEdge:
        usual = sorted(channel for channel, count in channels[key].items() if 2 * count >= seen[key])
        return CircuitEdge(
            index[key[0]], index.get(key[1]), key[2], weights[key], usual, share=seen[key] / len(circuits)
        )

    saved_nodes = [
        CircuitNode(*n, fmean(attention[n]) if attention[n] else None, seen[n] / len(circuits)) for n in nodes
    ]
    return MergedCircuit(roles=columns, nodes=saved_nodes, edges=[merged_edge(key) for key in edges])


def _columns(roles: Sequence[Sequence[str]]) -> list[str]:
    """In the order in which they usually come; the unnamed tokens stand before the last."""
    places: defaultdict[str, list[float]] = defaultdict(list)
    for own in roles:
        for position, role in enumerate(own):
            places[role].append((position + 1) / len(own))
    ordered = sorted(places.keys() - {_OTHER}, key=lambda role: (fmean(places[role]), role))
    return [*ordered[:-1], *([_OTHER] if _OTHER in places else []), *ordered[-1:]]
