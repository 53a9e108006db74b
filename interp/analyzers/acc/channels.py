"""A head's bilinear form `W_Q W_Kᵀ = U Σ Vᵀ` as `d_head` independent channels."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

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


_REMEMBERED = 2048
_known: OrderedDict[tuple[object, ...], Channels] = OrderedDict()


def channels_of(w_q: Float[Tensor, "d_model d_head"], w_k: Float[Tensor, "d_model d_head"], scale: float) -> Channels:
    """`decompose`, remembered by a projection of the weights themselves, so that it can never go stale."""
    probe = torch.arange(1, len(w_q) + 1, dtype=w_q.dtype, device=w_q.device).square().sin()
    key = (scale, w_q.device, *((probe @ weight).cpu().numpy().tobytes() for weight in (w_q, w_k)))
    if key not in _known:
        _known[key] = decompose(w_q, w_k, scale)
        if len(_known) > _REMEMBERED:
            _known.popitem(last=False)
    return _known[key]
