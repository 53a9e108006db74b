"""One head's query and key weights as ACC++ reads them. They are the same for every prompt."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.channels import channels_of
from interp.analyzers.acc.circuit import Side
from interp.engine import AttentionWeights
from interp.errors import InterpError


class QKCircuit:
    """A head's query and key weights. A norm on them has its gain folded in and its scale frozen."""

    def __init__(self, layers: Sequence[AttentionWeights], layer: int, head: int, device: torch.device) -> None:
        weights, self._below = layers[layer], layers[:layer]
        self.layer, self.head, self.kv_head = layer, head, head // weights.group
        self.softmax, self.scale = weights.softmax(head), weights.scale
        query, key = weights.query(head), weights.key(self.kv_head)
        q_gain, k_gain = weights.head_norm("q").gain[head], weights.head_norm("k").gain[self.kv_head]
        self.w_q, self.w_k = (query.weight * q_gain).to(device), (key.weight * k_gain).to(device)
        self.b_q, self.b_k = (query.bias * q_gain).to(device), (key.bias * k_gain).to(device)
        try:
            self.channels = channels_of(self.w_q, self.w_k, weights.scale)
        except InterpError as error:
            raise InterpError(f"Head {layer}.{head} cannot be traced: {error}.") from None
        self.reader: Float[Tensor, "d_model query_then_key"] = torch.cat([self.w_q, self.w_k], dim=1)
        self._bases: dict[Side, Tensor] = {}

    @cached_property
    def composed(self) -> Float[Tensor, "head d_head query_then_key"]:
        """How it reads the values of every head below it."""
        return torch.cat([layer.compose(self.reader).to(self.reader) for layer in self._below])

    def coordinates(self, side: Side) -> Float[Tensor, "d_head channel"]:
        """Takes a rotated query or key to its coordinates along the singular vectors."""
        return self.channels.query_map / self.channels.strengths if side == "dest" else self.channels.key_map

    def basis(self, side: Side) -> Float[Tensor, "d_model channel"]:
        """The singular vectors: U for the destination, and V for the source."""
        if side not in self._bases:
            self._bases[side] = (self.w_q if side == "dest" else self.w_k).double() @ self.coordinates(side)
        return self._bases[side]
