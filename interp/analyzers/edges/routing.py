"""Any set of edges ablated in one pass: `in_v = resid_v + sum_u mask[u, v] * (replacement_u - output_u)`.

A sender's output is that of the pass under way, so the sum is exact however many edges are ablated
(Miller et al. 2024). The model's own blocks do the rest.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.analyzers.edges.graph import EdgeGraph
from interp.analyzers.edges.replacements import ReplacementValues
from interp.engine import (
    Add,
    At,
    AttentionWeights,
    Edit,
    Feed,
    Model,
    Norm,
    Site,
    at_once,
    indexes_for,
    pick,
    slices,
    upload,
)
from interp.errors import InterpError

Tokens = Literal["all", "prompt", "generated"]
# Mixing 80 senders into 36 receivers for 400 tokens of GPT-2 took 48 ms token by token in tiles of this size,
# and 89 ms as one product over `[sender, token * d_model]`.
_TILE = 100
_MIXED_KINDS = (
    "resid_pre",
    "q",
    "k",
    "v",
    "attn_gate",
    "attn_in",
    "attn_out",
    "resid_mid",
    "mlp_in",
    "extra_in",
    "resid_post",
    "module",
)


class Differences:
    """`replacement - output` of the senders so far, and weighted sums of them."""

    def __init__(self, count: int, like: Float[Tensor, "token d_model"], differentiable: bool) -> None:
        # One buffer makes each sum a single product, but autograd cannot follow writes to it.
        self._buffer = None if differentiable else like.new_empty(len(like), count, like.shape[1])
        self._blocks: list[Tensor] = []
        self._filled = 0

    def append(self, block: Float[Tensor, "token sender d_model"]) -> None:
        if self._buffer is None:
            self._blocks.append(block)
        else:
            self._buffer[:, self._filled : self._filled + block.shape[1]] = block
        self._filled += block.shape[1]

    def scale(self, factor: float) -> None:
        if factor != 1:
            self._blocks = [block * factor for block in self._blocks]
            if self._buffer is not None:
                self._buffer[:, : self._filled] *= factor

    def added_to(
        self, stream: Float[Tensor, "token d_model"], mask: Float[Tensor, "sender receiver"], tokens: slice
    ) -> Float[Tensor, "chosen receiver d_model"]:
        total, first = stream[tokens, None], 0
        for block in self._blocks if self._buffer is None else [self._buffer[:, : self._filled]]:
            weights = mask[first : first + block.shape[1]].T.to(total).contiguous()
            total = torch.baddbmm(total, weights.expand(len(total), -1, -1), block[tokens].to(total))
            first += block.shape[1]
        return total


class EdgeRouter:
    """The state that the edits of one mask share during a pass. It starts afresh at the embedding."""

    def __init__(
        self,
        model: Model,
        graph: EdgeGraph,
        layers: Sequence[AttentionWeights | None],
        mask: Float[Tensor, "sender receiver"],
        donors: ReplacementValues,
        name: str = "Circuit",
    ) -> None:
        self._model, self._graph, self._layers, self._mask, self._donors = model, graph, layers, mask, donors
        self._tokens: Tokens = "all"
        self.device, self.name = model.device, name

    def edits(self, at: At | None = None, tokens: Tokens = "all") -> list[Edit]:
        self._tokens = tokens
        graph = self._graph
        senders = [EdgeAblation(site, self) for site in self._shortened(["resid_pre.*", *graph.sender_sites[1:]])]
        inputs = [site for layer in range(graph.n_layers) for site in graph.receiver_sites(layer)]
        receivers = [*self._shortened(inputs), "resid_post.-1"]
        return [*senders, *(EdgeAblation(site, self, at=at, tokens=tokens) for site in receivers)]

    def _shortened(self, sites: list[str]) -> list[str]:
        """With `kind.*` for a kind that is named in every layer."""
        by_kind = defaultdict(list)
        for site in sites:
            by_kind[site.partition(".")[0]].append(site)
        whole = {kind for kind, own in by_kind.items() if len(own) == self._graph.n_layers}
        return [site for kind, own in by_kind.items() for site in ([f"{kind}.*"] if kind in whole else own)]

    def describe(self) -> dict[str, Any]:
        ablated = (self._mask.detach().cpu() * self._graph.exists).double()
        digest = hashlib.sha256(ablated.numpy().tobytes()).hexdigest()
        return {"ablated": int(ablated.count_nonzero()), "ablated_sha256": digest, **self._donors.describe()}

    def visit(self, value: Tensor, site: Site, feed: Feed) -> Tensor:
        assert site.layer is not None
        match site.kind:
            case "resid_pre":
                if site.layer == 0:
                    self._begin(value, feed)
                    self._send(value, site, slice(0, 1))
                else:
                    self._differences.scale(self._graph.layers[site.layer - 1].scale)
                self._changes = self._read_by_heads(value, site.layer)
            case "z" | "attn_out" | "mlp_out" | "extra_out":
                self._send(value, site, self._graph.sent(site.kind, site.layer))
            case "q" | "k" | "v" | "attn_gate":
                return self._to_heads(value, site.kind)
            case "attn_in" | "mlp_in" | "extra_in":
                return self._to_stream(value, self._graph.received(site.kind, site.layer))
            case _:
                self._differences.scale(self._graph.layers[-1].scale)
                value = self._to_stream(value, slice(-1, None))
                del self._differences, self._changes
        return value

    def _begin(self, embedding: Float[Tensor, "batch column d_model"], feed: Feed) -> None:
        self._check_other_edits()
        self._donors.check(feed, self._tokens)
        live = feed.real
        if self._donors.unchanged is not None:
            live = live & (feed.positions >= self._donors.unchanged[feed.rows, None])
        rows, columns = live.nonzero(as_tuple=True)
        self._rows, self._positions = feed.rows[rows], feed.positions[rows, columns]
        self._live = indexes_for(embedding, rows, columns)
        self._exact = torch.promote_types(embedding.dtype, torch.float32)

        mask = self._mask * upload(self._graph.exists, self._mask.device)
        # An edge at 0 changes nothing and is skipped, unless its gradient is wanted.
        used = self._graph.exists if mask.requires_grad else (mask != 0).cpu()
        self._sending, self._receiving = used.any(1), used.any(0)
        self._used = upload(pick(mask, self._sending), self.device, self._exact)
        like = embedding[self._live].to(self._exact)
        self._differences = Differences(len(self._used), like, torch.is_grad_enabled())

    def _check_other_edits(self) -> None:
        """The sum holds only if the stream is still made of the outputs that were read, and of constants."""
        edits = self._model.edits
        others = [edit for edit in edits if getattr(edit, "router", None) is not self]
        if edits and edits[-1] in others:
            raise InterpError(
                f"{edits[-1]!r} was opened inside a set of ablated edges, which would not see what it changes. "
                "Give `model.edit` the edges last, and all of them as one set."
            )
        for edit in (edit for edit in others if not isinstance(edit, Add)):
            for site in self._model.resolve(edit.site):
                if site.kind in _MIXED_KINDS and str(site) not in self._graph.sender_sites:
                    raise InterpError(
                        f"{edit!r} rewrites a sum of several senders, so the edges from each can no longer be told "
                        "apart. With ablated edges, use Add there, or edit a sender ('z', 'mlp_out')."
                    )

    def _send(self, value: Tensor, site: Site, senders: slice) -> None:
        assert site.layer is not None
        if not (sending := self._sending[senders]).any():
            return
        output = value[self._live].to(self._exact)
        difference = self._donors.at(str(site), self._rows, self._positions, output) - output
        attention = self._layers[site.layer] if site.kind == "z" else None
        block = attention.change(output, difference) if attention else difference[:, None]
        self._differences.append(block if sending.all() else pick(block, slice(None), sending))

    def _to_stream(self, value: Float[Tensor, "batch column d_model"], receiver: slice) -> Tensor:
        if not self._receiving[receiver].any():
            return value
        read = self._differences.added_to(value[self._live].to(self._exact), self._used[:, receiver], slice(None))
        return value.index_put(self._live, read[:, 0].to(value.dtype))

    def _read_by_heads(self, stream: Tensor, layer: int) -> dict[str, Float[Tensor, "token head d_head"]]:
        """How a layer's queries, keys and values change. Each head normalises its own copy of the stream."""
        attention, stream, changes = self._layers[layer], stream[self._live].to(self._exact), {}
        if attention is None or "q" not in self._graph.layers[layer].receivers:
            return {}
        receiving = {kind: self._receiving[self._graph.received(kind, layer)] for kind in "qkv"}
        if not any(heads.any() for heads in receiving.values()):
            return {}
        receivers = self._graph.attending(layer)
        mask = pick(self._used[:, receivers], slice(None), self._receiving[receivers])
        size = _TILE if stream.is_cpu else at_once(16 * mask.shape[1] * stream.shape[1], device=stream.device)
        for tile in slices(len(stream), size):
            inputs = self._differences.added_to(stream, mask, tile)
            moved = _normalised(inputs, attention.norm) - _normalised(stream[tile, None], attention.norm)
            by_kind = moved.transpose(0, 1).split([int(heads.sum()) for heads in receiving.values()])
            for (kind, heads), own in zip(receiving.items(), by_kind, strict=True):
                chosen = slice(None) if heads.all() else heads
                for reader in (kind, "attn_gate") if kind == "q" and attention.gated else (kind,):
                    read = attention.read(reader, own, chosen).transpose(0, 1)
                    if reader not in changes:
                        changes[reader] = stream.new_zeros(len(stream), len(heads), read.shape[2])
                    changes[reader][indexes_for(stream, tile, chosen)] = read
        return changes

    def _to_heads(self, value: Float[Tensor, "batch column head d_head"], kind: str) -> Tensor:
        """The change is added, so that an outer `Add` stays."""
        if not self._changes:
            return value
        return value.index_put(self._live, (value[self._live] + self._changes[kind]).to(value.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class EdgeAblation(Edit):
    """The edit at one kind of site that ablates a set of edges."""

    router: EdgeRouter

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        return self.router.visit(value.to(self.router.device), site, feed).to(value.device)

    def describe(self) -> dict[str, Any]:
        where = {"site": self.site, "at": self.at, "tokens": self.tokens}
        return {"type": self.router.name, **where, **self.router.describe()}

    def __repr__(self) -> str:
        return f"{self.router.name}({self.site!r})"


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    """`norm.normalise` with its gain, as one kernel: it runs on a copy of the stream for every head."""
    if norm.eps is None:
        return x
    fused = functional.layer_norm if norm.centres else functional.rms_norm
    return fused(x, x.shape[-1:], norm.gain, eps=norm.eps)
