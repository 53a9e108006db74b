"""A model's norms as plain numbers, so that they can be folded into weights and their scales held fixed."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.engine.architecture.architecture import Architecture
from interp.engine.runtime.float32 import float32_arithmetic
from interp.engine.runtime.passes import evaluating
from interp.engine.weights.projections import Projection, detached_float, read_parameter, upcast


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
    shift: Float[Tensor, "head d_head"] | None = None
    """Only a LayerNorm has one. That also centres."""

    def _centred(self, x: Tensor) -> Tensor:
        x = x.to(self.gain)
        return x if self.shift is None else x - x.mean((-2, -1) if self.across_heads else -1, keepdim=True)

    def scale(self, x: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head"]:
        if self.eps is None:
            return self.gain.new_ones(x.shape[:-1])
        squares = self._centred(x).square().mean(-1)
        return ((squares.mean(-1, keepdim=True).expand_as(squares) if self.across_heads else squares) + self.eps).sqrt()

    def apply(self, x: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head d_head"]:
        scaled = self._centred(x) * self.gain / self.scale(x)[..., None]
        return scaled if self.shift is None else scaled + self.shift


def read_norm(architecture: Architecture, path: str | None, layer: int | None, width: int | None = None) -> Norm:
    """`width` is that of a norm without weights, if it is not the stream's."""
    module: Any = None if path is None else architecture.part(path, layer)
    if (weight := read_parameter(module, "weight")) is None:
        weight = residual_like(architecture, layer or 0).new_ones(width or architecture.d_model)
    gain, shift = detached_float(weight).to(architecture.device), read_parameter(module, "bias")
    shift = torch.zeros_like(gain) if shift is None else shift.detach().to(gain)
    if module is None:
        return Norm(gain, shift, None, False)
    if (kind := architecture.family.norm) is not None:
        centres, plus_one, eps = kind == "layer", kind == "rms_plus_one", None
    elif module in architecture.measured:
        centres, plus_one, eps = architecture.measured[module]
    else:
        centres, plus_one, eps = architecture.measured[module] = _probe(module, weight)
    stated = (getattr(module, name, None) for name in ("variance_epsilon", "eps", "epsilon"))
    return Norm(gain + 1 if plus_one else gain, shift, next((one for one in stated if one is not None), eps), centres)


def _probe(module: nn.Module, weight: Tensor) -> tuple[bool, bool, float]:
    """Whether a norm centres, whether it adds one to its weight, and its epsilon, from its output on four vectors."""
    large, small = 256.0, 2.0**-9
    signs = 1.0 - 2 * (torch.arange(weight.numel()) % 2).view(weight.shape)
    vectors = torch.stack([0 * signs, large * signs, small * signs, large * signs.abs()])
    with (
        evaluating(module),
        torch.autocast(weight.device.type, enabled=False),
        float32_arithmetic(module, weight.dtype),
    ):
        outputs = module.forward(vectors.to(weight.device, upcast(weight).dtype)[None])[0]
    shift, *others, own = torch.cat([outputs.detach(), weight.detach()[None].to(outputs)]).cpu().double()
    gain, shrunk, constant = (one - shift for one in others)
    eps = small**2 * (float(gain.square().sum() / shrunk.square().sum()) - 1)
    return bool(constant.norm() < gain.norm() / 2), bool((gain * signs - own).mean() > 0.5), float(f"{eps:.3g}")


def read_head_norm(architecture: Architecture, kind: str, layer: int) -> HeadNorm:
    """For `q`, `k` or `v`. Where queries or keys are scaled in advance, that is part of the gain."""
    block, heads, index = architecture.layers[layer], architecture.heads(layer), "qkv".index(kind)
    shape = (heads.queries if kind == "q" else heads.keys, heads.width)
    attention: Any = architecture.part(block.attn, layer)
    factor = (*block.qk_scales, 1.0)[index] * (attention.scaling if kind == "q" and block.scales_queries else 1.0)
    if (path := (*(block.qk_norms or (None, None)), block.v_norm)[index]) is None:
        ones = detached_float(residual_like(architecture, layer)).new_ones(1).to(architecture.device)
        return HeadNorm((factor * ones).expand(shape))
    norm = read_norm(architecture, path, layer, heads.width)
    gain, shift = (factor * one.view(-1, heads.width).expand(shape) for one in (norm.gain, norm.shift))
    return HeadNorm(gain, norm.eps, norm.gain.shape[-1] > heads.width, shift if norm.centres else None)


def residual_like(architecture: Architecture, layer: int) -> Tensor:
    """An empty tensor with the dtype and device of a layer's stream. Norms are neither quantised nor adapted."""
    block = architecture.layers[layer]
    norm = architecture.find(block.attn_norm or block.attn_post_norm or block.mlp_norm, layer)
    for part in chain([norm], architecture.blocks[layer].modules(), architecture.trunk.modules()):
        stored = getattr(part, "weight", None)
        if isinstance(stored, Tensor) and stored.is_floating_point() and stored.element_size() > 1:
            return read_parameter(part, "weight").new_empty(0)
    return torch.empty(0, device=architecture.device)
