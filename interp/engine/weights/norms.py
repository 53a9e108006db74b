"""A model's norms as plain numbers, so that they can be folded into weights and their scales held fixed."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.weights.projections import Projection, detached_float, read_parameter


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or RMSNorm of the residual stream, as tensors."""

    gain: Float[Tensor, "d_model"]
    shift: Float[Tensor, "d_model"]
    eps: float | None
    """None where a family has no norm, and this is the identity."""
    centres: bool

    def centre(self, x: Tensor, dim: int = -1) -> Tensor:
        """Remove the mean, which LayerNorm never sees. RMSNorm does see it, so there this does nothing."""
        return x - x.mean(dim, keepdim=True) if self.centres else x

    def scale(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "..."]:
        """The number that the norm divides this residual by."""
        if self.eps is None:
            return self.gain.new_ones(x.shape[:-1])
        return (self.centre(x.to(self.gain)).square().mean(-1) + self.eps).sqrt()

    def normalise(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.centre(x.to(self.gain)) / self.scale(x)[..., None]

    def affine(self, normalised: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """The norm's output, which the model's own weights read, from what folded weights read."""
        return self.centre(normalised.to(self.gain)) * self.gain + self.shift

    def fold(self, reader: Projection) -> Projection:
        weight = reader.weight.to(self.gain)
        return Projection(
            self.centre(self.gain[:, None] * weight, dim=-2), reader.bias.to(weight) + self.shift @ weight
        )


@dataclass(frozen=True)
class HeadNorm:
    """The norm of queries or keys between their projection and the rotation: `x * gain / scale(x)`."""

    gain: Float[Tensor, "head d_head"]
    eps: float | None = None
    """None if nothing is divided by."""
    across_heads: bool = False

    def scale(self, x: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head"]:
        if self.eps is None:
            return self.gain.new_ones(x.shape[:-1])
        squares = x.to(self.gain).square().mean(-1)
        return ((squares.mean(-1, keepdim=True).expand_as(squares) if self.across_heads else squares) + self.eps).sqrt()

    def apply(self, x: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head d_head"]:
        return x.to(self.gain) * self.gain / self.scale(x)[..., None]


def read_norm(architecture: Architecture, path: str | None, layer: int | None) -> Norm:
    if path is None:
        ones = detached_float(residual_like(architecture, 0)).new_ones(architecture.d_model).to(architecture.device)
        return Norm(ones, torch.zeros_like(ones), None, False)
    module: Any = architecture.part(path, layer)
    gain, shift = (
        detached_float(read_parameter(module, "weight")).to(architecture.device),
        read_parameter(module, "bias"),
    )
    gain = gain + 1 if architecture.family.norm == "rms_plus_one" else gain
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(
        gain,
        torch.zeros_like(gain) if shift is None else shift.detach().to(gain),
        eps,
        architecture.family.norm == "layer",
    )


def read_head_norm(architecture: Architecture, kind: str, layer: int) -> HeadNorm:
    """For `q` or `k`. Where queries are scaled in advance, that is part of the gain."""
    family, shape = (
        architecture.family,
        (architecture.n_heads if kind == "q" else architecture.n_kv_heads, architecture.d_head),
    )
    attention: Any = architecture.part(family.attn, layer)
    factor = attention.scaling if kind == "q" and family.scales_queries else 1.0
    if family.qk_norms is None:
        return HeadNorm(detached_float(residual_like(architecture, 0)).new_full(shape, factor).to(architecture.device))
    norm = read_norm(architecture, family.qk_norms["qk".index(kind)], layer)
    return HeadNorm(factor * norm.gain.view(-1, shape[1]).expand(shape), norm.eps, len(norm.gain) > shape[1])


def residual_like(architecture: Architecture, layer: int) -> Tensor:
    """An empty tensor with the dtype and device of a layer's stream. Norms are neither quantised nor adapted."""
    family = architecture.family
    return read_parameter(architecture.part(family.attn_norm or family.attn_post_norm, layer), "weight").new_empty(0)
