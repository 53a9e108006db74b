"""The edge graph: its senders, its receivers and which may read which. Nothing here runs a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.engine import Model, Weights
from interp.errors import InterpError, suggest

ARROW = "->"
EdgeSet = Bool[Tensor, "sender receiver"]
_BRANCHES = ("attn", "mlp", "extra")
_BRANCH_OF = {"z": "attn", "q": "attn", "k": "attn", "v": "attn"}


@dataclass(frozen=True)
class GraphLayer:
    """One block's senders and receivers: each kind of site with its number of heads, or None for one node."""

    senders: Mapping[str, int | None]
    receivers: Mapping[str, int | None]
    parallel: bool
    gated: bool = False
    """Whether each head has a gate, which reads what its query does."""
    coupled: bool = False
    """Whether a head's output depends on the other heads' inputs, through a norm over all of them."""
    shares_kv: bool = False
    scale: float = 1.0
    """What multiplies the stream at its end."""

    @classmethod
    def of(cls, model: Model, weights: Weights, layer: int) -> "GraphLayer":
        attention = None if weights.why_not("z", layer) else weights.attention(layer)
        senders: dict[str, int | None] = {"z": attention.heads.queries} if attention else {}
        receivers: dict[str, int | None] = {}
        by_head = attention is not None and not weights.why_not("q", layer)
        if attention is not None and by_head:
            receivers = {"q": attention.heads.queries, "k": attention.heads.keys, "v": attention.heads.keys}
        for branch in (branch for branch in _BRANCHES if layer in model.layers_with(f"{branch}_out")):
            if branch != "attn" or attention is None:
                senders[f"{branch}_out"] = None
            if branch != "attn" or not by_head:
                if reason := weights.why_not(f"{branch}_in", layer):
                    reason = (branch == "attn" and weights.why_not("q", layer)) or reason
                    raise InterpError(f"The edges into layer {layer} of {model.name} cannot be told apart: {reason}.")
                receivers[f"{branch}_in"] = None
        return cls(
            senders,
            receivers,
            weights.parallel(layer),
            gated=by_head and attention is not None and attention.gated,
            coupled=by_head and attention is not None and attention.head_norm("q").across_heads,
            shares_kv=weights.shares_kv(layer),
            scale=weights.stream_scale(layer),
        )


@dataclass(frozen=True)
class EdgeGraph:
    """`EdgeGraph.of(model).mask(["z.9.9->logits"])` marks edges in a `[sender, receiver]` matrix.

    Senders are `embed` (tokens and positions), each head `z.9.9` and each `mlp_out.3`. Receivers are the inputs,
    before their norm, of each `q.9.6`, `k.9.6`, `v.9.6` and `mlp_in.3`, and of the `logits`. Both are in the order
    of the forward pass, so a receiver reads the first so many senders. A mixer that cannot be split by head is one
    sender `attn_out.2`, or one receiver `attn_in.2`.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    parallel: bool
    """Whether an MLP runs beside its layer's heads, and so cannot read them."""
    blocks: tuple[GraphLayer, ...] = ()
    """By default each has these heads and an MLP."""

    @classmethod
    def of(cls, model: Model) -> "EdgeGraph":
        weights = model.weights
        weights.require_sums()
        blocks = tuple(GraphLayer.of(model, weights, layer) for layer in range(model.n_layers))
        heads = (model.n_heads, model.n_kv_heads) if model.layers_with("z") else (0, 0)
        return cls(model.n_layers, *heads, blocks[0].parallel, blocks)

    @cached_property
    def layers(self) -> tuple[GraphLayer, ...]:
        receivers = {"q": self.n_heads, "k": self.n_kv_heads, "v": self.n_kv_heads, "mlp_in": None}
        return (
            self.blocks or (GraphLayer({"z": self.n_heads, "mlp_out": None}, receivers, self.parallel),) * self.n_layers
        )

    @cached_property
    def sender_sites(self) -> list[str]:
        return ["resid_pre.0", *(f"{kind}.{layer}" for kind, layer in self._sent)]

    @cached_property
    def heads(self) -> list[tuple[int, int]]:
        """The layer and number of each head that is a sender."""
        return [(layer, head) for layer, own in enumerate(self.layers) for head in range(own.senders.get("z") or 0)]

    @cached_property
    def sources(self) -> Bool[Tensor, "sender"]:
        """The senders that see the tokens themselves: the embedding, and Gemma 4's for each layer."""
        return torch.tensor([name.startswith(("embed", "extra_out")) for name in self.senders])

    def receiver_sites(self, layer: int) -> list[str]:
        own = self.layers[layer]
        return [f"{kind}.{layer}" for kind in (*own.receivers, *["attn_gate"] * own.gated)]

    @cached_property
    def senders(self) -> list[str]:
        return ["embed", *_names([own.senders for own in self.layers])]

    @cached_property
    def receivers(self) -> list[str]:
        return [*_names([own.receivers for own in self.layers]), "logits"]

    def sent(self, kind: str, layer: int) -> slice:
        """The senders at one site, such as `z` or `mlp_out` of a layer."""
        return self._sent[kind, layer]

    def received(self, kind: str, layer: int) -> slice:
        """The receivers at one site, such as `q` or `mlp_in` of a layer."""
        return self._received[kind, layer]

    def attending(self, layer: int) -> slice:
        """All the receivers at a layer's `q`, `k` and `v`."""
        return slice(self.received("q", layer).start, self.received("v", layer).stop)

    @cached_property
    def exists(self) -> EdgeSet:
        readable = torch.full((len(self.receivers),), len(self.senders))
        for (kind, layer), receivers in self._received.items():
            own = self.layers[layer]
            branch = "attn" if own.parallel and kind == "mlp_in" else _branch(kind)
            first = next(sender for sender in own.senders if _branch(sender) == branch)
            readable[receivers] = self.sent(first, layer).start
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
        fed = self.sources
        for _ in range(3 * self.n_layers):
            fed = fed | (self._inputs & kept[fed].any(0)).any(1)
        return kept & fed[:, None] & self.heard(kept)

    def heard(self, kept: EdgeSet) -> Bool[Tensor, "receiver"]:
        """The receivers from which these edges lead to the logits."""
        heard = torch.arange(len(self.receivers)) == len(self.receivers) - 1
        for _ in range(3 * self.n_layers):
            heard = heard | self._inputs[(kept & heard).any(1)].any(0)
        return heard

    @cached_property
    def _inputs(self) -> Bool[Tensor, "sender receiver"]:
        """Which receivers each sender is, or may be, computed from."""
        inputs = torch.zeros_like(self.exists)
        for (kind, layer), senders in self._sent.items():
            own, heads = self.layers[layer], torch.arange(senders.stop - senders.start)
            for receiver, count in own.receivers.items():
                receivers = self.received(receiver, layer)
                if _branch(receiver) == _branch(kind) and count and not own.coupled:
                    inputs[senders.start + heads, receivers.start + heads // (len(heads) // count)] = True
                elif _branch(receiver) == _branch(kind):
                    inputs[senders, receivers] = True
            for (receiver, earlier), receivers in self._received.items() if own.shares_kv else ():
                inputs[senders, receivers] |= (
                    _branch(kind) == "attn" and earlier < layer and receiver in ("k", "v", "attn_in")
                )
        return inputs

    @cached_property
    def _sent(self) -> dict[tuple[str, int], slice]:
        return _places([own.senders for own in self.layers], 1)

    @cached_property
    def _received(self) -> dict[tuple[str, int], slice]:
        return _places([own.receivers for own in self.layers], 0)

    def _legend(self) -> str:
        return (
            "Senders are embed, z.LAYER.HEAD and mlp_out.LAYER; receivers are q.LAYER.HEAD (or k, v), mlp_in.LAYER and "
            f"logits. This model has {self.n_layers} layers of {self.n_heads} heads, {self.n_kv_heads} for k and v."
            + " A mixer without heads is attn_out.LAYER and attn_in.LAYER."
            * any("q" not in one.receivers for one in self.layers)
        )


def _branch(kind: str) -> str:
    return _BRANCH_OF.get(kind, kind.partition("_")[0])


def _names(layers: list[Mapping[str, int | None]]) -> list[str]:
    return [
        f"{kind}.{layer}{head}"
        for layer, sites in enumerate(layers)
        for kind, count in sites.items()
        for head in ([""] if count is None else [f".{head}" for head in range(count)])
    ]


def _places(layers: list[Mapping[str, int | None]], first: int) -> dict[tuple[str, int], slice]:
    places = {}
    for layer, sites in enumerate(layers):
        for kind, count in sites.items():
            places[kind, layer] = slice(first, first := first + (count or 1))
    return places
