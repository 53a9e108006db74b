"""Folded and centred weights, computed on the side from the model's current parameters.

With `x̂ = norm.normalise(x)`, every reader is `x̂ @ W + b`: the norm's gain and shift are folded into `W`
and `b`. Under LayerNorm, readers and writers are also centred over `d_model`, and value biases move into
`b_O`. These are TransformerLens's conventions, and none of them changes the model's function.
Views are at least float32. Nothing is kept between calls, so they follow a model that is being trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from interp.engine.anatomy import Anatomy
from interp.engine.products import product
from interp.engine.sites import Site
from interp.errors import InterpError


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`."""

    weight: Float[Tensor, "*head d_in d_out"]
    bias: Float[Tensor, "*head d_out"]


@dataclass(frozen=True)
class Norm:
    gain: Float[Tensor, "d_model"]
    shift: Float[Tensor, "d_model"]
    eps: float
    centres: bool

    def centre(self, x: Tensor, dim: int = -1) -> Tensor:
        """Remove the mean, which LayerNorm never sees. RMSNorm does see it, so there this does nothing."""
        return x - x.mean(dim, keepdim=True) if self.centres else x

    def scale(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "..."]:
        """The number that the norm divides this residual by."""
        return (self.centre(x.to(self.gain)).square().mean(-1) + self.eps).sqrt()

    def normalise(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.centre(x.to(self.gain)) / self.scale(x)[..., None]

    def fold(self, reader: Projection) -> Projection:
        weight = self.centre(self.gain[:, None] * reader.weight, dim=-2)
        return Projection(weight, reader.bias + self.shift @ reader.weight)


@dataclass(frozen=True)
class Rotary:
    """The rotation of queries and keys at each position. Dimension i pairs with i + r/2 of the first r."""

    cos: Float[Tensor, "position r"]
    sin: Float[Tensor, "position r"]

    def quarter_turn(self, x: Float[Tensor, "... d_head"]) -> Float[Tensor, "... r"]:
        """What the sines multiply."""
        first, second = x[..., : self.cos.shape[-1]].chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1)

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, rest: Tensor | float = 1.0) -> Tensor:
        """Rotate by any tables, such as a weighted sum of positions; `rest` scales the other dimensions."""
        r = self.cos.shape[-1]
        return torch.cat([x[..., :r] * cos + self.quarter_turn(x) * sin, x[..., r:] * rest], dim=-1)

    def rotate(self, x: Float[Tensor, "... d_head"], at: int | slice = slice(None)) -> Tensor:
        """Rotate `x` as at one position, or `[..., position, d_head]` as at each."""
        return self.mix(x, self.cos[at].to(x), self.sin[at].to(x))


class AttentionWeights:
    """One layer's attention: `weights.attention(9).query(6).weight` is head 9.6's folded `W_Q`."""

    def __init__(self, anatomy: Anatomy, layer: int) -> None:
        self._anatomy, self._layer = anatomy, layer
        self._by_head: dict[str, tuple[Tensor, Tensor]] = {}
        self.norm = _norm(anatomy, anatomy.family.attn_norm, layer)
        attention: Any = anatomy.part(anatomy.family.attn, layer)
        self.scale: float = getattr(attention, "scaling", anatomy.d_head**-0.5)
        """What `q @ k` is multiplied by."""
        self.group = anatomy.n_heads // anatomy.n_kv_heads
        """Query head h reads key/value head `h // group`."""

    def query(self, head: int | None = None) -> Projection:
        """`[head, d_model, d_head]`, or one head's `[d_model, d_head]`."""
        return self.norm.fold(self._reader("q", head))

    def key(self, kv_head: int | None = None) -> Projection:
        return self.norm.fold(self._reader("k", kv_head))

    def value(self, kv_head: int | None = None) -> Projection:
        """Its bias is zero: see `value_bias`."""
        folded = self.norm.fold(self._reader("v", kv_head))
        return Projection(folded.weight, torch.zeros_like(folded.bias))

    def output(self) -> Projection:
        """`W_O` as `[head, d_head, d_model]`, and the layer's one bias."""
        return Projection(self.norm.centre(self._output.weight), self.output_bias())

    @cached_property
    def value_bias(self) -> Float[Tensor, "kv_head d_head"]:
        """The constant part of the site `v`, which has been moved into the output bias."""
        reader = self._reader("v", None)
        if not self.norm.centres:
            return reader.bias
        shifted = self.norm.shift @ reader.weight.transpose(0, 1).flatten(1)
        return reader.bias + shifted.view_as(reader.bias)

    def output_bias(self, folded: bool = True) -> Float[Tensor, "d_model"]:
        if not folded:
            return self._output.bias
        constant = self.value_bias.repeat_interleave(self.group, dim=0).flatten()
        return self.norm.centre(self._output.bias + constant @ self._output.weight.flatten(0, 1))

    def write(self, z: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head d_model"]:
        """What each head adds to the residual, by the model's own `W_O`: no bias, and not centred."""
        weight = self._output.weight
        return einsum(z.to(weight), weight, "... head d_head, head d_head d_model -> ... head d_model")

    def compose(self, reader: Float[Tensor, "d_model d_out"]) -> Float[Tensor, "head d_head d_out"]:
        """`W_O @ reader`: how a later, folded reader sees each head's `z`."""
        weight = self._output.weight
        return product(weight.flatten(0, 1), reader.to(weight)).unflatten(0, weight.shape[:2])

    @cached_property
    def _output(self) -> Projection:
        raw = _linear(self._anatomy.part(self._anatomy.family.attn_proj, self._layer))
        return Projection(_exact(raw.weight).unflatten(0, (self._anatomy.n_heads, -1)), _exact(raw.bias))

    def _reader(self, kind: str, head: int | None) -> Projection:
        anatomy = self._anatomy
        if kind not in self._by_head:
            raw = _linear(anatomy.part(anatomy.family.qkv["qkv".index(kind)], self._layer))
            self._by_head[kind] = (
                anatomy.split_heads(kind, raw.weight).transpose(0, 1),
                anatomy.split_heads(kind, raw.bias),
            )
        weight, bias = self._by_head[kind]
        if head is not None:
            anatomy.check_head(Site(kind, self._layer), head)
            weight, bias = weight[head], bias[head]
        return Projection(_exact(weight), _exact(bias))


@dataclass(frozen=True)
class MLPWeights:
    norm: Norm
    pre: Projection
    """Gives the site `mlp_pre`."""
    linear: Projection | None
    """In a gated MLP, the branch that the activation multiplies."""
    output: Projection


class Unembedding:
    """The final norm and the unembedding. Only `folded` makes a second matrix the size of the vocabulary."""

    def __init__(self, anatomy: Anatomy) -> None:
        if anatomy.unembed is None:
            raise InterpError(f"This needs logits, but {anatomy.refused['logits']}.")
        self.norm = _norm(anatomy, anatomy.family.final_norm, None)
        self._raw = _linear(anatomy.unembed)
        self.vocab_size = self._raw.weight.shape[1]

    def folded(self, tokens: Sequence[int] | Tensor | None = None) -> Projection:
        """`[d_model, token]` for these tokens, or for all. It is not centred over the vocabulary."""
        index: Any = slice(None) if tokens is None else torch.as_tensor(tokens)
        return self.norm.fold(Projection(_exact(self._raw.weight[:, index]), _exact(self._raw.bias[index])))

    def logits(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """What the model would output if this were its last residual."""
        return self.read(self.norm.normalise(residual))

    def read(self, normalised: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """`x̂ @ W_U + b_U`, for an input that has been divided by the norm's scale already."""
        after_norm = self.norm.centre(normalised.to(self.norm.gain)) * self.norm.gain + self.norm.shift
        return product(after_norm, self._whole.weight, self._whole.bias)

    def direction(self, weights: Float[Tensor, "vocab"]) -> Float[Tensor, "d_model"]:
        """`W_U @ weights`: the residual direction that reads this combination of logits."""
        return self.norm.centre(self.norm.gain * self._combined(weights).weight)

    def bias(self, weights: Float[Tensor, "vocab"]) -> Float[Tensor, ""]:
        """`b_U @ weights`: the constant in this combination of logits."""
        combined = self._combined(weights)
        return combined.bias + self.norm.shift @ combined.weight

    def _combined(self, weights: Float[Tensor, "vocab"]) -> Projection:
        weights = weights.to(self.norm.gain)
        used = weights.nonzero()[:, 0]
        if len(used) > len(weights) // 8:
            return Projection(weights @ self._whole.weight.T, weights @ self._whole.bias)
        weights, rows = weights[used], _exact(self._raw.weight.T[used])
        return Projection(weights @ rows, weights @ _exact(self._raw.bias[used]))

    @cached_property
    def _whole(self) -> Projection:
        return Projection(_exact(self._raw.weight), _exact(self._raw.bias))


class Weights:
    """`model.weights`: views of a model's weights, each computed when it is asked for."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy

    def attention(self, layer: int) -> AttentionWeights:
        return AttentionWeights(self._anatomy, self._anatomy.check_layer(layer))

    def mlp(self, layer: int) -> MLPWeights:
        anatomy, family, layer = self._anatomy, self._anatomy.family, self._anatomy.check_layer(layer)
        norm = _norm(anatomy, family.mlp_norm, layer)

        def exact(path: str) -> Projection:
            raw = _linear(anatomy.part(path, layer))
            return Projection(_exact(raw.weight), _exact(raw.bias))

        linear = None if family.mlp_linear is None else norm.fold(exact(family.mlp_linear))
        output = exact(family.mlp_proj)
        output = Projection(norm.centre(output.weight), norm.centre(output.bias))
        return MLPWeights(norm, norm.fold(exact(family.mlp_in)), linear, output)

    def unembedding(self) -> Unembedding:
        return Unembedding(self._anatomy)

    def final_norm(self) -> Norm:
        return _norm(self._anatomy, self._anatomy.family.final_norm, None)

    def rotary(self, length: int) -> Rotary | None:
        """The model's own rotation of the first `length` positions; None if it has none."""
        if (path := self._anatomy.family.rotary) is None:
            return None
        like = next(self._anatomy.blocks[0].parameters()).detach()
        cos, sin = self._anatomy.part(path).forward(like, torch.arange(length, device=like.device)[None])
        return Rotary(_exact(cos[0]), _exact(sin[0]))


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _linear(module: Any) -> Projection:
    """The module's own parameters as `[d_in, d_out]`, not copied."""
    from transformers.pytorch_utils import Conv1D

    weight = module.weight if isinstance(module, nn.Linear | Conv1D) else None
    if weight is None or weight.is_meta or not weight.is_floating_point() or weight.element_size() < 2:
        raise InterpError(
            f"Weight views need plain weights in memory, but this {type(module).__name__} is wrapped, "
            "quantised or offloaded. Captures and edits still work."
        )
    weight = weight.detach() if isinstance(module, Conv1D) else weight.detach().T
    return Projection(weight, weight.new_zeros(weight.shape[1]) if module.bias is None else module.bias.detach())


def _norm(anatomy: Anatomy, path: str, layer: int | None) -> Norm:
    module: Any = anatomy.part(path, layer)
    gain, shift = _exact(module.weight), getattr(module, "bias", None)
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(gain, torch.zeros_like(gain) if shift is None else _exact(shift), eps, anatomy.family.norm == "layer")
