"""Large matrix products of our own. The model's forward pass keeps whichever routines it uses."""

import torch
from jaxtyping import Float
from torch import Tensor

# On CPUs torch multiplies float32 with MKL, which on an AMD EPYC took 67 ms for 2000 x 768 x 3072 where
# oneDNN took 30. The operator is private, so its absence must cost only speed.
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
_WORTH_IT = 2_000_000
"""Multiply-adds below which oneDNN's set-up costs more than it saves."""


def product(
    x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_in d_out"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "... d_out"]:
    """`x @ weight + bias`."""
    suited = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * weight.shape[1] >= _WORTH_IT
    needs_graph = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
    if _ONEDNN is None or not suited or needs_graph or not torch.backends.mkldnn.enabled:
        return torch.nn.functional.linear(x, weight.T, bias)
    flat = _ONEDNN(x.reshape(-1, x.shape[-1]), weight.T, bias, "none", [], "")
    return flat.view(*x.shape[:-1], -1)
