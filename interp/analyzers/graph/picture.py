"""A graph's groups and links, in words and in the explorer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from interp.analyzers.acc import TracedCircuit
from interp.analyzers.base.predictions import name_options
from interp.analyzers.graph.findings import GraphPart, Hop, Link, NodeGroup, PromptGraph
from interp.analyzers.graph.grouping import BANDS, band_of
from interp.report import Explorer, Network, NetworkEdge, NetworkNode, join_tokens, number, quoted, token_at

_LEGEND = ["raises the answer", "lowers it"]
_CAPTION = (
    "Read it upward, from the tokens to the answer. A blue box is a group of neurons or features at one token; one "
    "that writes the answer itself also names the token that it promotes most. A line is the part of the logit that "
    "passes between two boxes, and a label on it is the attention head that carries most of that."
)
_HINT = "Click a box for its nodes, and for the heads that lead into it."
_LINKS_EACH, _FIRST_LINKS, _LISTED_NODES, _REASONS = 2, 36, 12, 2
_SITES = {"attn_out": "mixer", "mlp_out": "MLP", "extra_out": "third branch"}


@dataclass(frozen=True)
class Picture:
    """Names the parts of one graph."""

    graph: PromptGraph

    @property
    def output(self) -> str:
        return name_options(self.graph.prediction.answer)

    def token(self, position: int) -> str:
        return token_at(self.graph.token_texts, position)

    def node_name(self, node: GraphPart) -> str:
        if node.kind == "error":
            return f"{'error of ' * bool(self.graph.scores)}{_SITES[node.site or '']} {node.layer}"
        return f"{node.kind} {node.layer}.{node.index}"

    def group_name(self, group: NodeGroup) -> str:
        if group.kind in ("token", "logit"):
            return self.token(group.position) if group.kind == "token" else self.output
        low, high = (extreme(self.graph.nodes[i].layer or 0 for i in group.nodes) for extreme in (min, max))
        if len(group.nodes) == 1:
            return f"{self.node_name(self.graph.nodes[group.nodes[0]])} at {self.token(group.position)}"
        layers = f"layer {low}" if low == high else f"layers {low}-{high}"
        return f"{self._counted(group)} in {layers} at {self.token(group.position)}"

    def reasons(self, hop: Hop, dest: int) -> list[tuple[str, str]]:
        """What ACC++ found for each side of a head's attention."""
        circuit, found = self.graph.attention, []
        if circuit is None:
            return []
        traced = TracedCircuit(circuit, self.graph.token_texts, "", "")
        for firing in circuit.firings:
            if circuit.nodes[firing.node].node != (hop.layer, "head", hop.head, dest, hop.source):
                continue
            for side, name in (("dest", "query"), ("src", "key")):
                edges = [circuit.edges[i] for i in circuit.incoming[firing.node] if circuit.edges[i].side == side]
                removal = firing.dest if side == "dest" else firing.src
                if edges:
                    causes = " and ".join(traced.node_name(edge.upstream) for edge in edges[:_REASONS])
                    more = f" (+{len(edges) - _REASONS})" * (len(edges) > _REASONS)
                    without = f"without those signals {number(removal.after)}, random {number(removal.control)}"
                    found.append((name, f"{causes}{more}; {without}"))
        return found

    def paths(self, count: int) -> Iterator[list[Link]]:
        """From a token to the logit: each time the one whose weakest link is strongest, of what the others leave."""
        links, groups = self.drawn_links, self.graph.groups
        left = [link.weight for link in links]
        order = sorted(range(len(links)), key=lambda index: links[index].downstream)
        for _ in range(count):
            best = {i: (float("inf"), list[int]()) for i, group in enumerate(groups) if group.kind == "token"}
            for index in order:
                width, path = best.get(links[index].upstream, (0.0, []))
                if min(width, left[index]) > best.get(links[index].downstream, (0.0,))[0]:
                    best[links[index].downstream] = min(width, left[index]), [*path, index]
            if len(groups) - 1 not in best:
                return
            width, path = best[len(groups) - 1]
            yield [links[index] for index in path]
            for index in path:
                left[index] -= width

    @cached_property
    def drawn_links(self) -> list[Link]:
        """The strongest out of each group and into it. Those within one band and position can run both ways, and are
        left out."""
        cells, kept = [(group.band, group.position) for group in self.graph.groups], []
        outgoing, incoming = Counter[int](), Counter[int]()
        for link in (link for link in self.graph.links if cells[link.upstream] < cells[link.downstream]):
            if min(outgoing[link.upstream], incoming[link.downstream]) < _LINKS_EACH:
                kept.append(link)
            outgoing[link.upstream] += 1
            incoming[link.downstream] += 1
        return kept

    def network(self, label: str = "") -> Network:
        graph, links = self.graph, self.drawn_links
        bands = [[i for i in range(graph.layers) if band_of(i, graph.layers) == band] for band in range(BANDS)]
        names = [f"layer {own[0]}" if len(own) == 1 else f"L{own[0]}-{own[-1]}" if own else "" for own in bands]
        sizes, last = sorted(abs(link.weight) for link in links), len(graph.groups) - 1
        labelled = {(hop.layer, hop.head, hop.source): link for link in links[::-1] for hop in link.hops[:1]}
        edges = [
            NetworkEdge(
                last - link.upstream,
                last - link.downstream,
                abs(link.weight),
                min(abs(link.weight) / sizes[-min(3, len(sizes))], 1),
                int(link.weight < 0),
                number(link.weight, "+.2f"),
                details=list(self._heads(link)),
                label=f"head {link.hops[0].layer}.{link.hops[0].head}" if link in labelled.values() else "",
            )
            for link in links
        ]
        text, nodes = join_tokens(graph.token_texts), [self._drawn(group) for group in reversed(graph.groups)]
        title = label + (text if len(text) <= 90 else f"…{text[-89:]}")
        levels = ["tokens", *names, "output"]
        return Network(title, graph.token_texts, levels, nodes, edges, _LEGEND, _HINT, _FIRST_LINKS, padding=24)

    def _counted(self, group: NodeGroup) -> str:
        noun = "layer output" if group.kind == "error" and not self.graph.scores else group.kind
        return f"{len(group.nodes)} {noun}{'s' * (len(group.nodes) > 1)}"

    def _drawn(self, group: NodeGroup) -> NetworkNode:
        name, adds = self.group_name(group), f"Adds {number(group.attribution, '+.2f')} to the logit."
        if group.kind == "logit":
            return NetworkNode(self.output, group.position, BANDS + 1, "root", name)
        if group.kind == "token":
            return NetworkNode(number(self.graph.tokens[group.position], "+.1f"), group.position, 0, "plain", name)
        nodes = sorted((self.graph.nodes[i] for i in group.nodes), key=lambda node: -abs(node.attribution))
        label = self._counted(group)
        if group.direct > max(group.attribution / 3, 0):  # or else what it promotes says little of what it does
            label += f": {group.promotes[0].strip() or quoted(group.promotes[0])}"
        return NetworkNode(
            label,
            group.position,
            group.band + 1,
            "plain" if group.kind == "error" else "strong",
            name,
            remark=adds + (f" Promotes {', '.join(map(quoted, group.promotes))}." if group.promotes else ""),
            details=[line for node in nodes[:_LISTED_NODES] for line in self._about(node)],
        )

    def _about(self, node: GraphPart) -> Iterator[tuple[str, str]]:
        promotes = f", promotes {', '.join(map(quoted, node.promotes[:3]))}" if node.promotes else ""
        yield self.node_name(node), number(node.attribution, "+.2f") + promotes
        for example in node.examples or ():
            marked = [f"[{token}]" if i == example.index else token for i, token in enumerate(example.tokens)]
            yield "", f"{number(example.activation)}: {''.join(marked)}"

    def _heads(self, link: Link) -> Iterator[tuple[str, str]]:
        dest = self.graph.groups[link.downstream].position
        for hop in link.hops:
            attends = f"attends to {self.token(hop.source)} with {number(hop.attention)}"
            yield f"head {hop.layer}.{hop.head}", f"carries {number(hop.weight, '+.2f')}; {attends}"
            yield from ((f"its {side} reads", causes) for side, causes in self.reasons(hop, dest))


def explorer(graphs: list[PromptGraph]) -> list[Explorer]:
    networks = [Picture(one).network(f"{i}: " * (len(graphs) > 1)) for i, one in enumerate(graphs) if one.links]
    return [Explorer(networks, caption=_CAPTION)] if networks else []
