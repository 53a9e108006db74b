"""The candidates that explain a head's scores: (component, channel) pairs on the query and key sides.

Candidate `i` is channel `i % d_head` of component `i // d_head`, as `Stream.node` counts components.
On either side, the candidates' effects add up to the row of scores.
"""

from functools import cached_property
from typing import Literal

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.acc.circuit import Node, Side, other_side
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.analyzers.acc.removal import Removal
from interp.analyzers.acc.stream import Stream
from interp.engine import product


class Reader:
    """One downstream head, and all that lies below it as its query and key weights see it."""

    def __init__(self, stream: Stream, qk_circuit: QKCircuit) -> None:
        layer, head, kv_head = qk_circuit.layer, qk_circuit.head, qk_circuit.kv_head
        self.stream, self.qk_circuit, self.rotary = stream, qk_circuit, stream.rotary(layer)
        self.channels, self.softmax = qk_circuit.channels, qk_circuit.softmax
        own = stream.head_scales(qk_circuit)
        self.query_scale, self.key_scale = scales = stream.norm_scale(layer) * own
        own, scales = (x.T.repeat_interleave(len(qk_circuit.b_q), dim=1) for x in (own, scales))

        projected = stream.project(qk_circuit)
        self.patterns = stream.mixing[: len(projected.heads)]
        self.head_queries, self.head_keys = projected.heads.chunk(2, dim=-1)
        # The head's own biases are one more component, which the stream's norm does not scale.
        others = torch.cat([projected.others / scales, torch.cat([qk_circuit.b_q, qk_circuit.b_k]) / own[None]])
        self.other_queries, self.other_keys = others.chunk(2, dim=-1)

        attended = torch.stack([stream.site("rot_q", layer)[:, head], stream.site("rot_k", layer)[:, kv_head]])
        summed = stream.attend(projected.heads) / scales + others.sum(0)
        summed, size = (torch.stack(x.chunk(2, dim=-1)) for x in (summed, others.abs().amax(0)))
        stream.require_sum(self.rotate(summed), attended, size, f"the queries and keys of head {layer}.{head}")
        # Scores can be 1e5 while their differences are near 1, so from here on small things are float64.
        self.queries: Float[Tensor, "position channel"] = attended[0].double() @ self.channels.query_map
        self.keys: Float[Tensor, "position channel"] = attended[1].double() @ self.channels.key_map

    def rotate(self, x: Tensor, at: int | slice = slice(None)) -> Tensor:
        return x if self.rotary is None else self.rotary.rotate(x, at)

    @cached_property
    def other_key_channels(self) -> Float[Tensor, "other position channel"]:
        return self.rotate(self.other_keys.double()) @ self.channels.key_map


class DestSide:
    """What the components at the destination put into the query."""

    name: Side = "dest"

    def __init__(self, reader: Reader, dest: int) -> None:
        self._reader, self.position = reader, dest
        self._keys = reader.keys[: dest + 1]
        weights = reader.patterns[:, dest, : dest + 1, None] / reader.query_scale[dest]
        heads = (weights * reader.head_queries[:, : dest + 1]).flatten(0, 1)
        self._parts: Float[Tensor, "component d_head"] = torch.cat([heads, reader.other_queries[:, dest]])
        to_channels = reader.channels.query_map
        if reader.rotary is not None:
            to_channels = reader.rotate(torch.eye(len(to_channels)).to(to_channels), dest) @ to_channels
        self._coefficients: Float[Tensor, "component channel"] = product(self._parts, to_channels.to(self._parts))

    def ranking(self, gradient: Float[Tensor, "key"]) -> Float[Tensor, "component channel"]:
        return self._coefficients * (gradient @ self._keys).to(self._parts)

    def effects(self, candidates: Int[Tensor, "chosen"]) -> Float[Tensor, "chosen key"]:
        return self._coefficients.take(candidates)[:, None] * self._keys.T[candidates % self._keys.shape[1]]

    def coordinates(self, removal: Removal) -> Float[Tensor, "removed"]:
        """Along each candidate's singular vector: the length of its part of the signal."""
        strengths = self._reader.channels.strengths
        return self._coefficients.take(removal.candidates) / strengths[removal.candidates % len(strengths)]

    def part(self, component: int) -> Float[Tensor, "d_head"]:
        """A component's share of the query, before rotation."""
        return self._parts[component]


class SourceSide:
    """What the components put into the keys. A candidate acts on every key at once, not on the source alone."""

    name: Side = "src"

    def __init__(self, reader: Reader, dest: int, source: int) -> None:
        self._reader, self.position, self._seen = reader, source, dest + 1
        self._query = reader.queries[dest]
        self._scale = reader.key_scale[: dest + 1].double()
        self._patterns = reader.patterns[:, : dest + 1, : dest + 1]
        self._messages = reader.head_keys[:, : dest + 1]
        self._others = reader.other_key_channels[:, : dest + 1]
        self._head_components = len(self._patterns) * self._seen

    def ranking(self, gradient: Float[Tensor, "key"]) -> Float[Tensor, "component channel"]:
        rotary, weights = self._reader.rotary, (gradient / self._scale).to(self._messages)
        plain = (weights @ self._patterns)[..., None]
        if rotary is None:
            mixed = self._messages * plain
        else:  # one message is rotated differently at each key: sum the rotations, not the messages
            tables = torch.cat([rotary.cos, rotary.sin], dim=1)[: self._seen].to(weights) * weights[:, None]
            cos, sin = einsum(self._patterns, tables, "head key source, key r -> head source r").chunk(2, dim=-1)
            mixed = rotary.mix(self._messages, cos, sin, rest=plain)
        heads = product(mixed.flatten(0, 1), (self._reader.channels.key_map * self._query).to(mixed))
        return torch.cat([heads, ((gradient @ self._others) * self._query).to(heads)])

    def coordinates(self, removal: Removal) -> Float[Tensor, "removed"]:
        return removal.effects[:, self.position] / self._query[removal.candidates % len(self._query)]

    def part(self, component: int) -> Float[Tensor, "d_head"]:
        if component >= self._head_components:
            return self._reader.other_keys[component - self._head_components, self.position]
        head, source = divmod(component, self._seen)
        return self._messages[head, source] * self._patterns[head, self.position, source] / self._scale[self.position]

    def effects(self, candidates: Int[Tensor, "chosen"]) -> Float[Tensor, "chosen key"]:
        component, channel = candidates // len(self._query), candidates % len(self._query)
        message = component.clamp(max=self._head_components - 1)
        head, source = message // self._seen, message % self._seen
        vectors, maps = self._messages[head, source].double(), self._reader.channels.key_map.T[channel]
        products = vectors * maps
        if (rotary := self._reader.rotary) is None:
            read = products.sum(-1, keepdim=True)
        else:
            r, cos, sin = rotary.cos.shape[1], rotary.cos[: self._seen].to(maps), rotary.sin[: self._seen].to(maps)
            read = products[:, :r] @ cos.T + (rotary.quarter_turn(vectors) * maps[:, :r]) @ sin.T
            read = read + products[:, r:].sum(-1, keepdim=True)
        from_heads = read * self._patterns[head, :, source] / self._scale
        from_others = self._others[(component - self._head_components).clamp(min=0), :, channel]
        coordinates = torch.where((component < self._head_components)[:, None], from_heads, from_others)
        return self._query[channel, None] * coordinates


Frame = Literal["rotated", "normalised", "raw"]


def signal_vectors(
    reader: Reader, side: DestSide | SourceSide, component: int, upstream: Node, channels: list[int], frame: Frame
) -> dict[str, list[float]]:
    """The upstream component projected onto the edge's singular vectors, and its image under `W_Q W_Kᵀ`.

    `rotated` is what was traced. `normalised` leaves out the rotation, and `raw` the norm's scale as well;
    neither applies to the head's own bias.
    """
    part = side.part(component).double()
    if frame == "rotated" or upstream.kind == "qk_offset":
        part = reader.rotate(part, side.position)
    elif frame == "raw":
        part = part * (reader.query_scale if side.name == "dest" else reader.key_scale)[side.position]
    qk_circuit = reader.qk_circuit
    own, other = (qk_circuit.basis(name)[:, channels] for name in (side.name, other_side(side.name)))
    coordinates = part @ qk_circuit.coordinates(side.name)[:, channels]
    singular = qk_circuit.channels.strengths[channels] / qk_circuit.scale
    return {"signal": (own @ coordinates).tolist(), "partner": (other @ (coordinates * singular)).tolist()}
