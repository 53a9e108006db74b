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
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.runtime.matmul import product
from interp.engine.runtime.softmax import Softmax, capped
from interp.engine.sites import Site
from interp.engine.weights.norms import HeadNorm, Norm, read_head_norm, read_norm, residual_like
from interp.engine.weights.projections import Projection, detached_float, read_linear, read_parameter
from interp.engine.weights.rotary import Rotary, read_rotary
from interp.errors import InterpError

_TOKENS_AT_ONCE = 256
"""Their columns in float64 stay in the processor's cache."""


class AttentionWeights:
    """One layer's attention: `weights.attention(9).query(6).weight` is head 9.6's folded `W_Q`."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        self._architecture, self._layer = architecture, layer
        self._by_head: dict[str, tuple[Tensor, Tensor]] = {}
        self.norm = read_norm(architecture, architecture.family.attn_norm, layer)
        attention: Any = architecture.part(architecture.family.attn, layer)
        attention = getattr(attention, "original_component", attention)
        self.scale: float = (
            1.0 if architecture.family.scales_queries else getattr(attention, "scaling", architecture.d_head**-0.5)
        )
        """What `rot_q @ rot_k` is multiplied by."""
        self._cap = getattr(attention, "attn_logit_softcapping", None)
        self._window = architecture.window(layer)
        self._sinks = read_parameter(attention, "sinks")
        self.group = architecture.n_heads // architecture.n_kv_heads
        """Query head h reads key/value head `h // group`."""

    def query(self, head: int | None = None) -> Projection:
        """`[head, d_model, d_head]`, or one head's `[d_model, d_head]`."""
        return self.norm.fold(self._reader("q", head))

    def key(self, kv_head: int | None = None) -> Projection:
        return self.norm.fold(self._reader("k", kv_head))

    def value(self, kv_head: int | None = None) -> Projection:
        """Its bias is zero, unless there are sinks: see `value_bias`."""
        folded = self.norm.fold(self._reader("v", kv_head))
        return Projection(folded.weight, torch.zeros_like(folded.bias)) if self._sinks is None else folded

    def head_norm(self, kind: str) -> HeadNorm:
        """What turns the site `q` or `k` into `rot_q` or `rot_k`, but for the rotation."""
        return read_head_norm(self._architecture, kind, self._layer)

    def softmax(self, head: int) -> Softmax:
        return Softmax(
            self._cap,
            self._window,
            None if self._sinks is None else detached_float(self._sinks[head]).to(self.norm.gain),
        )

    def output(self) -> Projection:
        """`W_O` as `[head, d_head, d_model]`, and the layer's one bias. Both include the gain of any post-norm."""
        return Projection(self.norm.centre(self._output.weight), self.output_bias())

    @cached_property
    def value_bias(self) -> Float[Tensor, "kv_head d_head"]:
        """The constant part of the site `v`, which has been moved into the output bias.

        That rests on weights that sum to one, so with sinks nothing is moved.
        """
        reader = self._reader("v", None)
        if self._sinks is not None:
            return torch.zeros_like(reader.bias)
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
        """Each head's output through `W_O`, before `output_scale` divides it: no bias, and not centred."""
        weight = self._output.weight
        return einsum(z.to(weight), weight, "... head d_head, head d_head d_model -> ... head d_model")

    def output_scale(self, z: Float[Tensor, "... head d_head"]) -> Float[Tensor, "..."] | None:
        """What a norm after attention divides the layer's output by; None where there is no such norm."""
        if self.post_norm is None:
            return None
        raw = self._raw_output
        return self.post_norm.scale(product(z.flatten(-2).to(raw.weight), raw.weight, raw.bias))

    def change(self, z: Float[Tensor, "... head d_head"], by: Tensor) -> Float[Tensor, "... head d_model"]:
        """How each head's part of `attn_out` changes when `z` moves `by` so much. The parts add up to the whole."""
        if self.post_norm is None:
            return self.write(by)
        share = self._output.bias / self._architecture.n_heads  # a post-norm scales the bias too
        after, before = (
            (self.write(x) + share) / self.output_scale(x)[..., None, None]  # type: ignore[index]
            for x in (z + by, z)
        )
        return after - before

    def compose(self, reader: Float[Tensor, "d_model d_out"]) -> Float[Tensor, "head d_head d_out"]:
        """`W_O @ reader`: how a later, folded reader sees each head's `z`."""
        weight = self._output.weight
        return product(weight.flatten(0, 1), reader.to(weight)).unflatten(0, weight.shape[:2])

    @cached_property
    def post_norm(self) -> Norm | None:
        """What the layer's output goes through before it is added."""
        path = self._architecture.family.attn_post_norm
        return None if path is None else read_norm(self._architecture, path, self._layer)

    @cached_property
    def _raw_output(self) -> Projection:
        raw = _linear(self._architecture, self._architecture.family.attn_proj, self._layer)
        return Projection(detached_float(raw.weight), detached_float(raw.bias))

    @cached_property
    def _output(self) -> Projection:
        weight, bias = self._raw_output.weight, self._raw_output.bias
        if self.post_norm is not None:
            weight, bias = weight * self.post_norm.gain, bias * self.post_norm.gain
        return Projection(weight.unflatten(0, (self._architecture.n_heads, -1)), bias)

    def _reader(self, kind: str, head: int | None) -> Projection:
        architecture = self._architecture
        if kind not in self._by_head:
            raw = _linear(architecture, architecture.family.qkv["qkv".index(kind)], self._layer)
            self._by_head[kind] = (
                architecture.split_heads(kind, raw.weight).transpose(0, 1),
                architecture.split_heads(kind, raw.bias),
            )
        weight, bias = self._by_head[kind]
        if head is not None:
            architecture.check_head(Site(kind, self._layer), head)
            weight, bias = weight[head], bias[head]
        return Projection(detached_float(weight), detached_float(bias))


@dataclass(frozen=True)
class MLPWeights:
    """One layer's MLP weights, with its norm folded in."""

    norm: Norm
    pre: Projection
    """Gives the site `mlp_pre`."""
    linear: Projection | None
    """In a gated MLP, the branch that the activation multiplies."""
    output: Projection
    raw_output: Projection
    """The same, not centred."""
    post_norm: Norm | None
    """What the output goes through before it is added."""


class Unembedding:
    """The final norm and the unembedding. Only `folded` makes a second matrix the size of the vocabulary."""

    def __init__(self, architecture: Architecture) -> None:
        if architecture.unembed is None:
            raise InterpError(f"This needs logits, but {architecture.refused['logits']}.")
        self.norm = read_norm(architecture, architecture.family.final_norm, None)
        self._raw = read_linear(architecture.unembed, residual_like(architecture, -1))
        self.vocab_size = self._raw.weight.shape[1]
        # Gemma 3's multimodal head ignores the cap in its text configuration.
        self.cap: float | None = getattr(architecture.module.config, "final_logit_softcapping", None)
        """A soft cap on the logits. `logits` applies it; the other methods are linear, and do not."""

    def folded(self, tokens: Sequence[int] | Tensor | None = None) -> Projection:
        """`[d_model, token]` for these tokens, or for all. It is not centred over the vocabulary."""
        return self.norm.fold(self._columns(slice(None) if tokens is None else torch.as_tensor(tokens)))

    def logits(
        self, residual: Float[Tensor, "... d_model"], tokens: Sequence[int] | None = None
    ) -> Float[Tensor, "... vocab"]:
        """What the model would output, for these tokens or for all, if this were its last residual."""
        normalised = self.norm.normalise(residual)
        if tokens is None:
            return capped(self.read(normalised), self.cap)
        reader = self.folded(tokens)
        return capped(normalised @ reader.weight + reader.bias, self.cap)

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
        """The weighted sum of the tokens' columns and biases.

        Added one by one to a float32 sum, the small terms of a whole vocabulary are rounded away. So the largest
        terms are summed in float64, and the rest in short blocks whose sums are added in float64.
        """
        rest = weights.cpu().double().clone()
        bias = self._raw.bias.cpu().double() @ rest
        largest = rest.abs().topk(min(_TOKENS_AT_ONCE, len(rest))).indices
        total = self._columns(largest).weight.cpu().double() @ rest[largest]
        rest[largest] = 0
        if rest.any():
            blocks = rest.to(self.norm.gain).split(_TOKENS_AT_ONCE)
            columns = self._raw.weight.split(_TOKENS_AT_ONCE, dim=1)
            sums = [part.to(block) @ block for part, block in zip(columns, blocks, strict=True)]
            total += torch.stack(sums).cpu().double().sum(0)
        return Projection(total.to(self.norm.gain), bias.to(self.norm.gain))

    def _columns(self, tokens: Tensor | slice) -> Projection:
        raw = self._raw
        index = tokens.to(raw.weight.device) if isinstance(tokens, Tensor) else tokens
        return Projection(raw.weight.T[index].T.to(self.norm.gain), raw.bias[index].to(self.norm.gain))

    @cached_property
    def _whole(self) -> Projection:
        return self._columns(slice(None))


class Weights:
    """`model.weights`: views of a model's weights, each computed when it is asked for."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture

    def attention(self, layer: int) -> AttentionWeights:
        return AttentionWeights(self._architecture, self._architecture.check_layer(layer))

    def mlp(self, layer: int) -> MLPWeights:
        architecture, family, layer = (
            self._architecture,
            self._architecture.family,
            self._architecture.check_layer(layer),
        )
        if family.mlp_pre is None:
            raise InterpError(f"This model has no MLP weights to view: {architecture.refused['mlp_pre']}.")
        norm = read_norm(architecture, family.mlp_norm, layer)

        def read(path: str | None, half: int | None = None) -> Projection:
            raw = _linear(architecture, path, layer)
            weight, bias = (
                detached_float(x if half is None else x.chunk(2, dim=-1)[half]) for x in (raw.weight, raw.bias)
            )
            return Projection(weight, bias)

        gate, other = (0, 1) if family.fuses_gate else (None, None)
        linear = None if family.mlp_linear is None else norm.fold(read(family.mlp_linear, other))
        raw = read(family.mlp_proj)
        output = Projection(norm.centre(raw.weight), norm.centre(raw.bias))
        post_norm = None if family.mlp_post_norm is None else read_norm(architecture, family.mlp_post_norm, layer)
        return MLPWeights(norm, norm.fold(read(family.mlp_pre, gate)), linear, output, raw, post_norm)

    def unembedding(self) -> Unembedding:
        return Unembedding(self._architecture)

    def final_norm(self) -> Norm:
        return read_norm(self._architecture, self._architecture.family.final_norm, None)

    def rotary(self, length: int, layer: int) -> Rotary | None:
        """The model's own rotation of the first `length` positions in a layer; None if it has none."""
        layer = self._architecture.check_layer(layer)
        return read_rotary(
            self._architecture, layer, length, residual_like(self._architecture, layer).to(self._architecture.device)
        )


def _linear(architecture: Architecture, path: str | None, layer: int) -> Projection:
    raw = read_linear(architecture.part(path, layer), residual_like(architecture, layer))
    return Projection(raw.weight.to(architecture.device), raw.bias.to(architecture.device))
