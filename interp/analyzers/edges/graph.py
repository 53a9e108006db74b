"""The edge graph: its senders, its receivers and which may read which. Nothing here runs a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.engine import Model
from interp.errors import InterpError, suggest

ARROW = "->"
EdgeSet = Bool[Tensor, "sender receiver"]


@dataclass(frozen=True)
class EdgeGraph:
    """`EdgeGraph.of(model).mask(["z.9.9->logits"])` marks edges in a `[sender, receiver]` matrix.

    Senders are `embed` (tokens and positions), each head `z.9.9` and each `mlp_out.3`. Receivers are the inputs,
    before their norm, of each `q.9.6`, `k.9.6`, `v.9.6` and `mlp_in.3`, and of the `logits`. Both are in the order
    of the forward pass, so a receiver reads the first so many senders.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool
    """Whether an MLP runs beside its layer's heads, and so cannot read them."""

    @classmethod
    def of(cls, model: Model) -> "EdgeGraph":
        model.weights  # noqa: B018  (refuses a model that cannot be taken apart)
        return cls(model.n_layers, model.n_heads, model.n_kv_heads, "resid_mid.0" not in model.sites)

    @cached_property
    def senders(self) -> list[str]:
        names = ["embed"]
        for layer in range(self.n_layers):
            names += [*(f"z.{layer}.{head}" for head in range(self.n_heads)), f"mlp_out.{layer}"]
        return names

    @cached_property
    def receivers(self) -> list[str]:
        names = []
        for layer in range(self.n_layers):
            names += [f"{kind}.{layer}.{head}" for kind in "qkv" for head in range(self._width(kind))]
            names.append(f"mlp_in.{layer}")
        return [*names, "logits"]

    def sent(self, kind: str, layer: int) -> slice:
        """The senders at the site `z` or `mlp_out` of a layer."""
        first = 1 + layer * (self.n_heads + 1)
        last_head = first + self.n_heads
        return slice(first, last_head) if kind == "z" else slice(last_head, last_head + 1)

    def received(self, kind: str, layer: int) -> slice:
        """The receivers at the site `q`, `k`, `v` or `mlp_in` of a layer."""
        kinds = ("q", "k", "v", "mlp_in")
        first = layer * sum(map(self._width, kinds)) + sum(map(self._width, kinds[: kinds.index(kind)]))
        return slice(first, first + self._width(kind))

    def attending(self, layer: int) -> slice:
        """All the receivers at a layer's `q`, `k` and `v`."""
        return slice(self.received("q", layer).start, self.received("v", layer).stop)

    @cached_property
    def exists(self) -> EdgeSet:
        readable = torch.full((len(self.receivers),), len(self.senders))
        for layer in range(self.n_layers):
            heads = self.sent("z", layer)
            readable[self.attending(layer)] = heads.start
            readable[self.received("mlp_in", layer)] = heads.start if self.parallel else heads.stop
        return torch.arange(len(self.senders))[:, None] < readable

    def __len__(self) -> int:
        return int(self.exists.sum())

    def mask(self, edges: Iterable[str]) -> EdgeSet:
        """The named edges."""
        senders, receivers = ({name: i for i, name in enumerate(names)} for names in (self.senders, self.receivers))
        marked = torch.zeros_like(self.exists)
        for edge in [edges] if isinstance(edges, str) else edges:
            sender, arrow, receiver = (part.strip() for part in str(edge).partition(ARROW))
            if not arrow:
                raise InterpError(f"{edge!r} is not an edge. Write sender->receiver, such as 'z.0.1->logits'.")
            for role, name, known in (("sender", sender, senders), ("receiver", receiver, receivers)):
                if name not in known:
                    raise InterpError(f"In {edge!r}, {name!r} is not a {role}.{suggest(name, known)} {self._legend()}")
            if not self.exists[senders[sender], receivers[receiver]]:
                raise InterpError(f"There is no edge {edge!r}: {receiver} is read before {sender} has written.")
            marked[senders[sender], receivers[receiver]] = True
        return marked

    def names(self, edges: EdgeSet) -> list[str]:
        return [f"{self.senders[u]}{ARROW}{self.receivers[v]}" for u, v in edges.nonzero().tolist()]

    def select(self, indexes: Int[Tensor, "chosen"]) -> EdgeSet:
        """The edges at these places in `names(exists)`."""
        chosen = torch.zeros(len(self), dtype=torch.bool)
        chosen[indexes] = True
        return torch.zeros_like(self.exists).masked_scatter(self.exists, chosen)

    def pruned(self, kept: EdgeSet) -> EdgeSet:
        """Those of the edges that lie on a route from the embedding to the logits."""
        fed = torch.arange(len(self.senders)) == 0
        for _ in range(2 * self.n_layers):
            fed = fed | (self._inputs & kept[fed].any(0)).any(1)
        return kept & fed[:, None] & self.heard(kept)

    def heard(self, kept: EdgeSet) -> Bool[Tensor, "receiver"]:
        """The receivers from which these edges lead to the logits."""
        heard = torch.arange(len(self.receivers)) == len(self.receivers) - 1
        for _ in range(2 * self.n_layers):
            heard = heard | self._inputs[(kept & heard).any(1)].any(0)
        return heard

    @cached_property
    def _inputs(self) -> Bool[Tensor, "sender receiver"]:
        """Which receivers each sender is computed from."""
        inputs, heads = torch.zeros_like(self.exists), torch.arange(self.n_heads)
        for layer in range(self.n_layers):
            inputs[self.sent("mlp_out", layer), self.received("mlp_in", layer)] = True
            for kind in "qkv":
                own = heads // (self.n_heads // self._width(kind))
                inputs[self.sent("z", layer).start + heads, self.received(kind, layer).start + own] = True
        return inputs

    def _width(self, kind: str) -> int:
        return {"q": self.n_heads, "mlp_in": 1}.get(kind, self.n_kv_heads)

    def _legend(self) -> str:
        return (
            "Senders are embed, z.LAYER.HEAD and mlp_out.LAYER; receivers are q.LAYER.HEAD (or k, v), mlp_in.LAYER and "
            f"logits. This model has {self.n_layers} layers of {self.n_heads} heads, {self.n_kv_heads} for k and v."
        )
