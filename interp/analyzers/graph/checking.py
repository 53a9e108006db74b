"""The exact checks of a graph: its top nodes are zeroed, and its top token is deleted, each beside controls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from interp.analyzers.graph.edits import node_edits
from interp.analyzers.graph.findings import AblationOutcome, GraphPart, NodeCheck, TokenCheck, ranked_nodes
from interp.analyzers.graph.transcoders import Transcoders
from interp.engine import Answers, FrozenPass, Model, OneDNNMatmul, Prompt, upload

_DRAWS = 5


@dataclass(frozen=True)
class ExactChecks:
    """Runs the model itself on one prompt."""

    model: Model
    ids: list[int]
    answers: Answers
    sinks: list[int]
    transcoders: Transcoders
    random: np.random.Generator

    def nodes(
        self, frozen: FrozenPass, parts: list[GraphPart], candidates: list[GraphPart], count: int
    ) -> NodeCheck | None:
        """A random neuron is another of the same layer and position. Other nodes are drawn among the `candidates`,
        of which at most a third are zeroed."""
        if not (top := ranked_nodes(parts, self.sinks)[:count]) or (self.transcoders and parts[top[0]].kind == "error"):
            return None
        if parts[top[0]].kind == "neuron":
            active = self._most_active_neurons(frozen, len(top))
            random = [[self._other_neuron(frozen, parts[index]) for index in top] for _ in range(_DRAWS)]
        else:
            pool = [one for one in candidates if one.kind == parts[top[0]].kind and one.position not in self.sinks]
            top = top[: max(len(pool) // 3, 1)]
            active = sorted(pool, key=lambda one: -self._size(frozen, one))[: len(top)]
            random = [[pool[i] for i in self.random.permutation(len(pool))[: len(top)]] for _ in range(_DRAWS)]
        first, second, *others = map(self._zeroed, [[parts[index] for index in top], active, *random])
        return NodeCheck(top, first, second, others)

    def tokens(self, attributions: Sequence[float]) -> TokenCheck | None:
        others = [position for position in range(len(self.ids)) if position not in self.sinks]
        if len(others) < 2:
            return None
        others.remove(top := max(others, key=attributions.__getitem__))
        positions = [top, *self.random.permutation(others)[:_DRAWS].tolist()]
        return TokenCheck(positions, self._outcomes([self.ids[:at] + self.ids[at + 1 :] for at in positions]))

    def _zeroed(self, nodes: list[GraphPart]) -> AblationOutcome:
        with self.model.edit(node_edits(nodes, 0.0, self.transcoders)):
            return self._outcomes([self.ids])[0]

    def _outcomes(self, rows: list[list[int]]) -> list[AblationOutcome]:
        with OneDNNMatmul(self.model.device):
            logits = self.model.capture([*map(Prompt, rows)], "logits", at=-1)["logits"].cpu().double()
        probabilities = logits.softmax(-1)[:, self.answers.answer_ids].sum(1)
        return [
            *map(AblationOutcome, probabilities.tolist(), (logits @ self.answers.readout(logits.shape[1])).tolist())
        ]

    def _other_neuron(self, frozen: FrozenPass, node: GraphPart) -> GraphPart:
        mlp = frozen.blocks[node.layer or 0].mlp
        assert mlp is not None
        width = mlp.activations.shape[1]
        return replace(node, index=((node.index or 0) + int(self.random.integers(1, width))) % width)

    def _most_active_neurons(self, frozen: FrozenPass, count: int) -> list[GraphPart]:
        counted = torch.tensor([position not in self.sinks for position in range(len(self.ids))])
        counted = upload(counted, frozen.embed.device)[:, None]
        layers = {layer: block.mlp.activations for layer, block in enumerate(frozen.blocks) if block.mlp}
        tops = [(own.abs() * counted).flatten().topk(min(count, own.numel())) for own in layers.values()]
        owners = [layer for layer, top in zip(layers, tops, strict=True) for _ in range(len(top.values))]
        places = torch.cat([top.indices for top in tops]).tolist()
        chosen = torch.cat([top.values for top in tops]).topk(count).indices.tolist()
        found = ((owners[i], *divmod(places[i], layers[owners[i]].shape[1])) for i in chosen)
        return [GraphPart("neuron", layer, position, index, None, 0.0) for layer, position, index in found]

    @staticmethod
    def _size(frozen: FrozenPass, node: GraphPart) -> float:
        if node.site is None:
            return abs(node.activation or 0.0)
        return float(frozen.blocks[node.layer or 0].unexplained[node.site][node.position].norm())
