"""The candidates that explain a head's scores: (component, channel) pairs on the query and key sides.

Candidate `i` is channel `i % d_head` of component `i // d_head`, as `Stream.node` counts components.
On either side, the candidates' effects add up to the row of scores. A head's firings in all prompts are taken together.

Nearly all components are heads' messages, and few of those matter. So each side bounds a message's ranking from above
by Cauchy and Schwarz, which a rotation does not change, and ranks exactly only those that it is asked for.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.analyzers.acc.circuit import Node, Side, other_side
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.analyzers.acc.removal import Firings, RemovalEffects
from interp.analyzers.acc.stream import TracedBatch


class Reader:
    """One downstream head, and all that lies below it in some prompts as its query and key weights see it."""

    def __init__(self, batch: TracedBatch, qk_circuit: QKCircuit, prompts: Sequence[int]) -> None:
        layer, self.prompts, self.rows = qk_circuit.layer, prompts, batch.rows(prompts)
        self.batch, self.qk_circuit, self.rotary = batch, qk_circuit, batch.rotary(layer)
        self.channels, self.softmax = qk_circuit.channels, qk_circuit.softmax
        own = batch.head_scales(qk_circuit)[:, self.rows, :, None]
        self._scales = batch.norm_scales[layer][self.rows, :, None] * own
        self.query_scale, self.key_scale = self._scales[..., 0]
        self.query_parts, self.key_parts = batch.project(qk_circuit, prompts)
        self.heads = len(self.query_parts.heads)
        # The head's own biases are one more component, which the stream's norm does not scale.
        self.other_queries, self.other_keys = (
            torch.cat([parts.others / scale, (bias / norm)[None]])
            for parts, bias, scale, norm in zip(
                (self.query_parts, self.key_parts), (qk_circuit.b_q, qk_circuit.b_k), self._scales, own, strict=True
            )
        )
        rotated = (("rot_q", qk_circuit.head), ("rot_k", qk_circuit.kv_head))
        self._attended = torch.stack([batch.sites[f"{kind}.{layer}"][self.rows, :, head] for kind, head in rotated])
        # Scores can be 1e5 while their differences are near 1, so from here on small things are float64.
        self.queries: Float[Tensor, "prompt position channel"] = self._attended[0].double() @ self.channels.query_map
        self.keys: Float[Tensor, "prompt position channel"] = self._attended[1].double() @ self.channels.key_map

    def check(self, dests: Int[Tensor, "prompt n"], mixing: Float[Tensor, "head prompt n source"]) -> None:
        """That the components add up to the queries and keys.

        A prompt's first head is its highest, so that one is checked at every position, and the others where they fire.
        """
        batch, messages = self.batch, (self.query_parts.heads, self.key_parts.heads)
        own = torch.arange(len(dests), device=dests.device)[:, None]
        if batch.checked.issuperset(self.prompts):
            delivered = [(mixing @ one).sum(0) for one in messages]
        else:
            (dests,) = batch.indexes(
                [[min(i, batch.lengths[row] - 1) for i in range(batch.width)] for row in self.prompts]
            )
            reach = batch.reach[: self.heads, self.rows, :, None]
            delivered = [batch.patterns.over_sources(self.rows, one).mul_(reach).sum(0)[own, dests] for one in messages]
        others = torch.stack([self.other_queries[:, own, dests], self.other_keys[:, own, dests]])
        summed = torch.stack(delivered) / self._scales[:, own, dests] + others.sum(1)
        what = f"the queries and keys of head {self.qk_circuit.layer}.{self.qk_circuit.head}"
        batch.require_sum(self.rotate(summed, dests), self._attended[:, own, dests], others.abs().amax(1), what)
        batch.checked.update(self.prompts)

    def rotate(self, x: Tensor, at: int | slice | Tensor = slice(None)) -> Tensor:
        return x if self.rotary is None else self.rotary.rotate(x, at)

    @cached_property
    def other_key_channels(self) -> Float[Tensor, "other prompt position channel"]:
        return self.rotate(self.other_keys).double() @ self.channels.key_map


class DestSide:
    """What the components at the destination put into the query."""

    name: Side = "dest"

    def __init__(self, reader: Reader, firings: Firings, mixing: Float[Tensor, "head prompt n source"]) -> None:
        self._reader, self._owners, self._messages = reader, firings.owners, reader.query_parts.heads
        weights = mixing / reader.query_scale[firings.owners, firings.dests].view(*mixing.shape[1:3], 1)
        self._weights: Float[Tensor, "head firing source"] = weights.flatten(1, 2)
        self._others: Float[Tensor, "other firing d_head"] = reader.other_queries[:, firings.owners, firings.dests]
        self._maps: Float[Tensor, "firing d_head channel"] = reader.channels.query_map.expand(
            len(firings.dests), -1, -1
        )
        if reader.rotary is not None:
            units = torch.eye(self._maps.shape[1], dtype=self._maps.dtype, device=mixing.device).expand_as(self._maps)
            self._maps = reader.rotate(units, firings.dests[:, None]) @ reader.channels.query_map
        along = firings.gradients.unflatten(0, mixing.shape[1:3]) @ reader.keys
        self._ranks = (self._maps * along.flatten(0, 1)[:, None]).to(mixing)
        lengths = (weights * reader.query_parts.lengths[:, :, None]).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
        self.bounds: Float[Tensor, "firing message"] = lengths * _steepest(self._ranks)
        self.other_ranking: Float[Tensor, "firing other channel"] = self._others.transpose(0, 1) @ self._ranks

    def ranking(self, firings: Int[Tensor, "f"], messages: Int[Tensor, "f m"]) -> Float[Tensor, "f m channel"]:
        return self._weighted(firings[:, None], messages) @ self._ranks[firings]

    def effects(
        self, firings: Int[Tensor, "n"], components: Int[Tensor, "n"], channels: Int[Tensor, "n"]
    ) -> RemovalEffects:
        coefficients = (self.parts(firings, components) * self._maps[firings, :, channels]).sum(-1)
        keys = self._reader.keys[self._owners[firings], :, channels]
        return RemovalEffects(coefficients[:, None] * keys, coefficients / self._reader.channels.strengths[channels])

    def parts(self, firings: Int[Tensor, "n"], components: Int[Tensor, "n"]) -> Float[Tensor, "n d_head"]:
        """Each component's share of the query, before rotation."""
        is_message, message, other = _told_apart(components, self.bounds.shape[1])
        return torch.where(is_message, self._weighted(firings, message), self._others[other, firings])

    def _weighted(self, firings: Tensor, messages: Tensor) -> Float[Tensor, "... d_head"]:
        heads, sources = messages // self._messages.shape[2], messages % self._messages.shape[2]
        return self._messages[heads, self._owners[firings], sources] * self._weights[heads, firings, sources, None]


class SourceSide:
    """What the components put into the keys. A candidate acts on every key at once, not on the source alone."""

    name: Side = "src"

    def __init__(self, reader: Reader, firings: Firings) -> None:
        self._reader, self._batch, self._firings, self._messages = reader, reader.batch, firings, reader.key_parts.heads
        self._queries, self._scales = reader.queries[firings.owners, firings.dests], reader.key_scale[firings.owners]
        self._prompts = reader.batch.indexes(reader.prompts)[0][firings.owners]
        self._weights: Float[Tensor, "firing key"] = (firings.gradients / self._scales).to(self._messages)
        self._ranks = (reader.channels.key_map * self._queries[:, None]).to(self._messages)
        steepest, by_prompt = _steepest(self._ranks), (len(reader.prompts), -1)
        if (rotary := reader.rotary) is not None:  # some models' tables lengthen what they rotate
            self._tables = torch.cat([rotary.cos, rotary.sin], dim=1).to(self._messages)
            steepest = steepest * torch.hypot(rotary.cos, rotary.sin).max().clamp(min=1)
        reach = (
            self._batch.reach[: reader.heads, reader.rows, :, None]
            * (self._weights.abs() * steepest).unflatten(0, by_prompt).mT
        )
        bounds = self._batch.patterns.over_dests(reader.rows, reach) * reader.key_parts.lengths[..., None]
        self.bounds: Float[Tensor, "firing message"] = bounds.permute(1, 3, 0, 2).flatten(2).flatten(0, 1)
        others = (firings.gradients.unflatten(0, by_prompt) @ reader.other_key_channels).flatten(1, 2) * self._queries
        self.other_ranking: Float[Tensor, "firing other channel"] = others.transpose(0, 1).to(self._messages)

    def ranking(self, firings: Int[Tensor, "f"], messages: Int[Tensor, "f m"]) -> Float[Tensor, "f m channel"]:
        vectors, mixing = self._read(firings[:, None], messages)
        weighted = mixing.mul_(self._weights[firings, None])
        plain = weighted.sum(-1, keepdim=True)
        if (rotary := self._reader.rotary) is None:
            return (vectors * plain) @ self._ranks[firings]
        # One message is rotated differently at each key: sum the rotations, not the messages.
        cos, sin = (weighted @ self._tables).chunk(2, dim=-1)
        return rotary.mix(vectors, cos, sin, rest=plain) @ self._ranks[firings]

    def effects(
        self, firings: Int[Tensor, "n"], components: Int[Tensor, "n"], channels: Int[Tensor, "n"]
    ) -> RemovalEffects:
        reader, (is_message, message, other) = self._reader, _told_apart(components, self.bounds.shape[1])
        (vectors, mixing), maps = self._read(firings, message), reader.channels.key_map.T[channels]
        products = vectors * maps
        if (rotary := reader.rotary) is None:
            read = products.sum(-1, keepdim=True)
        else:
            r = rotary.cos.shape[1]
            turned = torch.cat([products[:, :r], rotary.quarter_turn(vectors) * maps[:, :r]], dim=1)
            read = torch.addmm(products[:, r:].sum(-1, keepdim=True), turned, self._tables.double().T)
        from_others = reader.other_key_channels[other, self._firings.owners[firings], :, channels]
        along = torch.where(is_message, read * mixing.div_(self._scales[firings]), from_others)
        return RemovalEffects(
            self._queries[firings, channels, None] * along, along.gather(1, self._firings.sources[firings, None])[:, 0]
        )

    def parts(self, firings: Int[Tensor, "n"], components: Int[Tensor, "n"]) -> Float[Tensor, "n d_head"]:
        at, (is_message, message, other) = self._firings.sources[firings], _told_apart(components, self.bounds.shape[1])
        vectors, mixing = self._read(firings, message)
        from_heads = vectors * (mixing / self._scales[firings]).gather(1, at[:, None])
        return torch.where(is_message, from_heads, self._reader.other_keys[other, self._firings.owners[firings], at])

    def _read(self, firings: Tensor, messages: Tensor) -> tuple[Float[Tensor, "... d_head"], Float[Tensor, "... key"]]:
        """Each message, and how much of it reaches the stream at each key."""
        batch, prompts = self._batch, self._prompts[firings]
        heads, sources = messages // batch.width, messages % batch.width
        mixing = batch.patterns.columns(heads, prompts, sources)
        mixing = mixing.mul_(batch.reach[heads, prompts]) if batch.norms_output else mixing
        return self._messages[heads, self._firings.owners[firings], sources], mixing


def _steepest(ranks: Float[Tensor, "firing d_head channel"]) -> Float[Tensor, "firing 1"]:
    """The highest ranking that a vector of unit length can have."""
    return ranks.square().sum(1).amax(1, keepdim=True).sqrt()


def _told_apart(components: Int[Tensor, "n"], messages: int) -> tuple[Bool[Tensor, "n 1"], Tensor, Tensor]:
    """Whether each is a message, and an index that is safe among the messages and among the others."""
    message = components.clamp(max=messages - 1)
    return (components < messages)[:, None], message, (components - messages).clamp_(min=0)


Frame = Literal["rotated", "normalised", "raw"]


def signal_vectors(
    reader: Reader,
    prompt: int,
    side: Side,
    part: Float[Tensor, "d_head"],
    upstream: Node,
    channels: list[int],
    frame: Frame,
) -> dict[str, list[float]]:
    """An upstream component's `part` projected onto the edge's singular vectors, and its image under `W_Q W_Kᵀ`.

    `rotated` is what was traced. `normalised` leaves out the rotation, and `raw` the norm's scale as well;
    neither applies to the head's own bias.
    """
    part = part.double()
    if frame == "rotated" or upstream.kind == "qk_offset":
        part = reader.rotate(part, upstream.dest)
    elif frame == "raw":
        part = part * (reader.query_scale if side == "dest" else reader.key_scale)[prompt, upstream.dest]
    qk_circuit = reader.qk_circuit
    own, other = (qk_circuit.basis(name)[:, channels] for name in (side, other_side(side)))
    coordinates = part @ qk_circuit.coordinates(side)[:, channels]
    singular = qk_circuit.channels.strengths[channels] / qk_circuit.scale
    return {"signal": (own @ coordinates).tolist(), "partner": (other @ (coordinates * singular)).tolist()}
