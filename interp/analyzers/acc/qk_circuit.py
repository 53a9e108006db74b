"""One head's query and key weights as ACC++ reads them: the form `W_Q W_Kᵀ = U Σ Vᵀ` as `d_head` channels."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.circuit import Side
from interp.engine import AttentionWeights
from interp.errors import InterpError


@dataclass(frozen=True)
class Channels:
    """Maps from head space to channels, in float64: a score is `(q @ query_map) @ (k @ key_map)`."""

    query_map: Float[Tensor, "d_head channel"]
    key_map: Float[Tensor, "d_head channel"]
    strengths: Float[Tensor, "channel"]
    """The singular values, descending, times the scale of the scores."""


def decompose(w_q: Float[Tensor, "d_model d_head"], w_k: Float[Tensor, "d_model d_head"], scale: float) -> Channels:
    """With `W = Q T` for each matrix, the SVD of the small `T_q T_kᵀ` gives that of the whole form."""
    t_q, t_k = (_triangular_factor(weight.double()) for weight in (w_q, w_k))
    _, singular, v_transposed = torch.linalg.svd(t_q @ t_k.T)
    v = v_transposed.T
    return Channels(t_k.T @ v * scale, torch.linalg.solve_triangular(t_k, v, upper=True), singular * scale)


def _triangular_factor(weight: Float[Tensor, "d_model d_head"]) -> Float[Tensor, "d_head d_head"]:
    """Cholesky of the Gram matrix: several times faster than QR, and in float64 as good for float32 weights."""
    factor, failed = torch.linalg.cholesky_ex(weight.T @ weight, upper=True)
    if failed or not (factor.diagonal() > 1e-6 * weight.norm(dim=0)).all():
        raise InterpError("its query or key weights do not have full rank, so its channels are not defined")
    return factor


_REMEMBERED_BYTES = 2**27
_known: OrderedDict[tuple[object, ...], Channels] = OrderedDict()


def channels_of(w_q: Float[Tensor, "d_model d_head"], w_k: Float[Tensor, "d_model d_head"], scale: float) -> Channels:
    """`decompose`, remembered by a projection of the weights themselves, so that it can never go stale."""
    probe = torch.arange(1, len(w_q) + 1, dtype=w_q.dtype, device=w_q.device).square().sin()
    key = (scale, w_q.device, torch.cat([probe @ w_q, probe @ w_k]).cpu().numpy().tobytes())
    if key not in _known:
        _known[key] = decompose(w_q, w_k, scale)
        while len(_known) * 2 * _known[key].key_map.nbytes > _REMEMBERED_BYTES and len(_known) > 1:
            _known.popitem(last=False)
    return _known[key]


class QKCircuit:
    """A head's query and key weights. A norm on them has its gain folded in and its scale frozen."""

    def __init__(self, weights: AttentionWeights, layer: int, head: int, device: torch.device) -> None:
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

    def coordinates(self, side: Side) -> Float[Tensor, "d_head channel"]:
        """Takes a rotated query or key to its coordinates along the singular vectors."""
        return self.channels.query_map / self.channels.strengths if side == "dest" else self.channels.key_map

    def basis(self, side: Side) -> Float[Tensor, "d_model channel"]:
        """The singular vectors: U for the destination, and V for the source."""
        if side not in self._bases:
            self._bases[side] = (self.w_q if side == "dest" else self.w_k).double() @ self.coordinates(side)
        return self._bases[side]
