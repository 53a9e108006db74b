"""Folded and centred weights, computed on the side from the model's current parameters.

With `x̂ = norm.normalise(x)`, every reader is `x̂ @ W + b`: the norm's gain and shift are folded into `W`
and `b`. Under LayerNorm, readers and writers are also centred over `d_model`, and value biases move into
`b_O`. These are TransformerLens's conventions, and none of them changes the model's function.
Views are at least float32. Nothing is kept between calls, so they follow a model that is being trained. The methods
that multiply by weights do so on the model's own, and hold no wide copy of them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.architecture.architecture import Architecture, setting
from interp.engine.architecture.family import HeadLayout
from interp.engine.runtime.matmul import batched_product, product
from interp.engine.runtime.softmax import Softmax, capped
from interp.engine.runtime.transfers import pick, upload, widest
from interp.engine.sites import Site
from interp.engine.weights.norms import HeadNorm, Norm, read_head_norm, read_norm, residual_like
from interp.engine.weights.projections import (
    Projection,
    detached_float,
    is_read_in_place,
    read_linear,
    read_parameter,
    upcast,
)
from interp.engine.weights.rotary import Rotary, read_rotary
from interp.errors import InterpError

_TOKENS_AT_ONCE = 256
"""Their columns in float64 stay in the processor's cache."""

_KEPT_BYTES = 50e6

Failures = Mapping[Site, str]
"""The sites that the views do not reproduce, each with the self-check that showed it."""


class AttentionWeights:
    """One layer's attention: `weights.attention(9).query(6).weight` is head 9.6's folded `W_Q`."""

    def __init__(self, architecture: Architecture, layer: int, why_no_readers: str | None = None) -> None:
        self._architecture, self._layer, self._why_no_readers = architecture, layer, why_no_readers
        block = self._block = architecture.layers[layer]
        self.heads = architecture.heads(layer)
        self._head_norms: dict[str, HeadNorm] = {}
        self._kept: dict[str | None, Projection] = {}
        self.multiplier = block.outputs("attn_out")[0][1]
        self.norm = read_norm(architecture, block.attn_norm, layer)
        attention: Any = architecture.part(block.attn, layer)
        attention = getattr(attention, "original_component", attention)
        self.scale: float = block.attn_scale or (1.0 if block.scales_queries else usual_scale(attention, self.heads))
        """What `rot_q @ rot_k` is multiplied by."""
        self._cap = getattr(attention, "attn_logit_softcapping", None)
        self._sinks = read_parameter(attention, "sinks")
        self._window, self._chunk = architecture.window(layer), architecture.chunk(layer)
        self.group = self.heads.queries // self.heads.keys
        """Query head h reads key/value head `h // group`."""
        self.gated = block.attn_gate is not None
        self._moves_value_bias = self._sinks is None and not (self.gated or block.v_norm or why_no_readers)

    def query(self, head: int | None = None) -> Projection:
        """`[head, d_model, d_head]`, or one head's `[d_model, d_head]`."""
        return self.norm.fold(self._reader("q", head))

    def key(self, kv_head: int | None = None) -> Projection:
        return self.norm.fold(self._reader("k", kv_head))

    def value(self, kv_head: int | None = None) -> Projection:
        """Its bias is zero wherever that can be moved: see `value_bias`."""
        folded = self.norm.fold(self._reader("v", kv_head))
        return Projection(folded.weight, torch.zeros_like(folded.bias)) if self._moves_value_bias else folded

    def head_norm(self, kind: str) -> HeadNorm:
        """What turns the site `q` or `k` into `rot_q` or `rot_k`, but for the rotation."""
        if kind not in self._head_norms:
            self._head_norms[kind] = read_head_norm(self._architecture, kind, self._layer)
        return self._head_norms[kind]

    def softmax(self, head: int | slice) -> Softmax:
        return Softmax(
            self._cap,
            self._window,
            None if self._sinks is None else detached_float(self._sinks[head]).to(self.norm.gain),
            self._chunk,
        )

    def output(self) -> Projection:
        """`W_O` as `[head, d_head, d_model]`, and the layer's one bias. Both include the gain of any post-norm."""
        weight = self._after_gain(detached_float(self.own_output().weight))
        return Projection(self.norm.centre(weight).unflatten(0, (self.heads.queries, -1)), self.output_bias())

    def ov(self, head: int) -> Float[Tensor, "d_model d_model"]:
        """A head's OV circuit, `W_V @ W_O`: from a source's normalised residual to what is written for it."""
        self._architecture.check_head(Site("z", self._layer), head)
        return self.value(head // self.group).weight @ self.output().weight[head]

    def qk(self, head: int) -> Float[Tensor, "d_model d_model"]:
        """A head's QK circuit, `W_Q @ W_K.T`, before `scale`, any norm of the heads, and any rotation."""
        return self.query(head).weight @ self.key(head // self.group).weight.T

    @cached_property
    def value_bias(self) -> Float[Tensor, "kv_head d_head"]:
        """The constant part of the site `v`, which has been moved into the output bias.

        That rests on weights that sum to one, so with sinks, a gate or a norm of the values nothing is moved.
        """
        if not self._moves_value_bias:
            return self.norm.gain.new_zeros(self.heads.keys, len(self.own_output().weight) // self.heads.queries)
        bias = detached_float(self._reader("v", None).bias)
        return bias + self.read("v", self.norm.shift[None, None])[:, 0] if self.norm.centres else bias

    def output_bias(self, folded: bool = True) -> Float[Tensor, "d_model"]:
        raw = self.own_output()
        if not folded:
            return self._after_gain(detached_float(raw.bias))
        constant = self.value_bias.repeat_interleave(self.group, dim=0).flatten()
        return self.norm.centre(self._after_gain(product(constant, raw.weight, raw.bias)))

    def project(self, kind: str, normalised: Float[Tensor, "... d_model"]) -> Float[Tensor, "... head d_head"]:
        """The site `q`, `k`, `v` or `attn_gate`, from the normalised stream."""
        raw = self._raw(self._block.projection(kind))
        projected = product(self.norm.affine(normalised), raw.weight, raw.bias)
        return self._architecture.split_heads(kind, self._layer, projected)

    def read(
        self, kind: str, inputs: Float[Tensor, "#head row d_model"], heads: Tensor | slice = slice(None)
    ) -> Float[Tensor, "head row d_head"]:
        """An input of its own for each of these heads, or one for all, through the unfolded `W_Q`, `W_K` or `W_V`."""
        weight = pick(self._reader(kind, None).weight, heads)
        return batched_product(inputs.expand(len(weight), -1, -1), weight)

    def pull_back(self, kind: str, gradients: Float[Tensor, "head row d_head"]) -> Float[Tensor, "head row d_model"]:
        """The transpose of `read`."""
        return batched_product(gradients, self._reader(kind, None).weight.mT)

    def write(self, z: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... head d_model"]:
        """Each head's output through `W_O`, before `output_scale` divides it: no bias, and not centred."""
        heads = z.to(self.norm.gain).reshape(-1, *z.shape[-2:]).transpose(0, 1)
        written = batched_product(heads, self.own_output().weight.unflatten(0, z.shape[-2:]))
        return self._after_gain(written).transpose(0, 1).reshape(*z.shape[:-1], written.shape[-1])

    def output_scale(self, z: Float[Tensor, "... head d_head"]) -> Float[Tensor, "..."] | None:
        """What a norm after attention divides the layer's output by; None where there is no such norm."""
        if self.post_norm is None:
            return None
        raw = self.own_output()
        return self.post_norm.scale(product(z.flatten(-2).to(self.norm.gain), raw.weight, raw.bias))

    def change(self, z: Float[Tensor, "... head d_head"], by: Tensor) -> Float[Tensor, "... head d_model"]:
        """How each head's part of `attn_out` changes when `z` moves `by` so much. The parts add up to the whole."""
        if self.post_norm is None:
            return self.write(by)
        share = self.output_bias(folded=False) / self.heads.queries  # a post-norm scales the bias too
        after, before = (
            (self.write(x) + share) / self.output_scale(x)[..., None, None]  # type: ignore[index]
            for x in (z + by, z)
        )
        return after - before

    def compose(self, reader: Float[Tensor, "d_model d_out"]) -> Float[Tensor, "head d_head d_out"]:
        """`W_O @ reader`: how a later, folded reader sees each head's `z`."""
        composed = product(self._after_gain(reader.to(self.norm.gain).T), self.own_output().weight.T)
        return composed.T.unflatten(0, (self.heads.queries, -1))

    @cached_property
    def post_norm(self) -> Norm | None:
        """What the layer's output goes through before it is added."""
        path = self._block.attn_post_norm
        return None if path is None else read_norm(self._architecture, path, self._layer)

    def own_output(self) -> Projection:
        """`W_O` as the model holds it, with all heads together: not folded, and in its dtype."""
        return self._raw(self._block.attn_proj)

    def own_value(self) -> Projection:
        """`W_V`, likewise."""
        by_head = self._reader("v", None)
        return Projection(by_head.weight.transpose(0, 1).flatten(1), by_head.bias.flatten())

    def _after_gain(self, written: Float[Tensor, "... d_model"]) -> Tensor:
        written = written if self.multiplier == 1 else written * self.multiplier
        return written if self.post_norm is None else written * self.post_norm.gain

    def _raw(self, path: str | None) -> Projection:
        """A copy, as of a quantised or offloaded layer, is kept only if those of all layers are small together."""
        architecture = self._architecture
        if (raw := self._kept.get(path)) is None:
            raw = _linear(architecture, path, self._layer)
            small = len(architecture.blocks) * raw.weight.nbytes <= _KEPT_BYTES
            if small or is_read_in_place(architecture.part(path, self._layer), architecture.device):
                self._kept[path] = raw
        return raw

    def _reader(self, kind: str, head: int | None) -> Projection:
        """In the model's own dtype."""
        architecture = self._architecture
        if self._why_no_readers:
            raise InterpError(f"Layer {self._layer} has no query, key and value weights: {self._why_no_readers}.")
        raw = self._raw(self._block.projection(kind))
        weight, bias = (
            architecture.split_heads(kind, self._layer, raw.weight).transpose(0, 1),
            architecture.split_heads(kind, self._layer, raw.bias),
        )
        if head is None:
            return Projection(weight, bias)
        architecture.check_head(Site(kind, self._layer), head)
        return Projection(weight[head], bias[head])


class MLPWeights:
    """One layer's MLP weights, with its norm folded in."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        self._architecture, self._family, self._layer = architecture, architecture.layers[layer], layer
        self.multiplier = self._family.outputs("mlp_out")[0][1]
        self.gated = self._family.mlp_linear is not None
        self.norm = read_norm(architecture, self._family.mlp_norm, layer)
        path = self._family.mlp_post_norm
        self.post_norm = None if path is None else read_norm(architecture, path, layer)
        """What the output goes through before it is added."""

    @cached_property
    def pre(self) -> Projection:
        """Gives the site `mlp_pre`."""
        return self.norm.fold(self._branch(self._family.mlp_pre, 0))

    @cached_property
    def linear(self) -> Projection | None:
        """In a gated MLP, the branch that the activation multiplies."""
        path = self._family.mlp_linear
        return None if path is None else self.norm.fold(self._branch(path, 1))

    @cached_property
    def output(self) -> Projection:
        raw = self.raw_output
        return Projection(self.norm.centre(raw.weight), self.norm.centre(raw.bias))

    @property
    def raw_output(self) -> Projection:
        """The same, not centred."""
        raw = self.own_output()
        weight, bias = detached_float(raw.weight), detached_float(raw.bias)
        scales = self.multiplier != 1 and self.post_norm is None
        return Projection(weight * self.multiplier, bias * self.multiplier) if scales else Projection(weight, bias)

    def project(self, normalised: Float[Tensor, "... d_model"]) -> Float[Tensor, "... neuron"]:
        """The site `mlp_pre`, from the normalised stream."""
        raw = self._branch(self._family.mlp_pre, 0)
        return product(self.norm.affine(normalised), raw.weight, raw.bias)

    def write(self, neurons: Float[Tensor, "... neuron"]) -> Float[Tensor, "... d_model"]:
        """The site `mlp_out`, from `mlp_post`."""
        raw = self.own_output()
        total = product(neurons.to(self.norm.gain), raw.weight, raw.bias)
        total = total if self.post_norm is None else self.post_norm.affine(self.post_norm.normalise(total))
        return total * self.multiplier

    def own_output(self) -> Projection:
        """The output projection as the model holds it: not folded, and in its dtype."""
        return _linear(self._architecture, self._family.mlp_proj, self._layer)

    def own_input(self, linear: bool = False) -> Projection:
        """Likewise the projection that gives `mlp_pre`, or the `linear` branch."""
        return self._branch(self._family.mlp_linear if linear else self._family.mlp_pre, int(linear))

    def _branch(self, path: str | None, half: int) -> Projection:
        raw = _linear(self._architecture, path, self._layer)
        if not self._family.fuses_gate:
            return raw
        return Projection(raw.weight.chunk(2, dim=-1)[half], raw.bias.chunk(2)[half])


class Unembedding:
    """The final norm and the unembedding. Only `folded` makes a second matrix the size of the vocabulary."""

    def __init__(self, architecture: Architecture) -> None:
        if architecture.unembed is None:
            raise InterpError(f"This needs logits, but {architecture.why_not('logits')}.")
        family = architecture.family
        self.norm = read_norm(architecture, family.final_norm, None)
        """Its gain and shift include the model's multipliers of the logits."""
        self._raw = read_linear(architecture.unembed, residual_like(architecture, -1))
        if (family.final_scale, family.logit_scale) != (1, 1):
            scale = family.final_scale * family.logit_scale
            self.norm = replace(self.norm, gain=self.norm.gain * scale, shift=self.norm.shift * scale)
            self._raw = replace(self._raw, bias=upcast(self._raw.bias) * family.logit_scale)
        self.vocab_size = self._raw.weight.shape[1]
        cap = family.logit_cap or setting(architecture.module.config, "final_logit_softcapping")
        self.cap: float | None = None if cap == math.inf else cap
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
        after_norm = self.norm.affine(normalised)
        raw = self._raw
        return product(after_norm.to(raw.weight.device), raw.weight, raw.bias).to(after_norm.device)

    def promoted(self, writes: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        """What these vectors add to each logit directly, if the final norm divides by one."""
        logits = self.read(torch.cat([self.norm.centre(writes), 0 * writes[:1]]))
        return logits[:-1].sub_(logits[-1])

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
        raw, gain, rest = self._raw, self.norm.gain, weights.cpu().double().clone()
        bias = widest(raw.bias)
        bias = bias @ upload(rest, bias.device)
        largest = rest.abs().topk(min(_TOKENS_AT_ONCE, len(rest))).indices
        columns = widest(self._columns(largest).weight)
        total = columns @ upload(rest[largest], columns.device)
        rest[largest] = 0
        if rest.any():
            whole, shares = len(rest) - len(rest) % _TOKENS_AT_ONCE, upload(rest.to(gain.dtype), raw.weight.device)
            blocks = raw.weight.T[:whole].unflatten(0, (-1, _TOKENS_AT_ONCE))
            sums = batched_product(shares[:whole].view(-1, 1, _TOKENS_AT_ONCE), blocks)[:, 0]
            sums = torch.cat([sums, product(shares[None, whole:], raw.weight.T[whole:])])
            total += widest(sums.to(gain.device)).sum(0)
        return Projection(total.to(gain), bias.to(gain))

    def _columns(self, tokens: Tensor | slice) -> Projection:
        raw = self._raw
        return Projection(pick(raw.weight.T, tokens).T.to(self.norm.gain), pick(raw.bias, tokens).to(self.norm.gain))


class Weights:
    """`model.weights`: views of a model's weights, each computed when it is asked for."""

    def __init__(self, architecture: Architecture, failures: Failures) -> None:
        self._architecture, self._failures = architecture, failures

    def why_not(self, kind: str, layer: int | None = None) -> str | None:
        """Why the views cannot be used for a site: `z` for the heads' outputs, `q` for their inputs, `scores` for
        their softmax, `mlp_pre`, or `logits`. Of `resid_post`: why a block is not the sum of its branches."""
        architecture = self._architecture
        if reason := self._failures.get(Site(kind, layer)) or architecture.why_not(kind, layer):
            return reason
        if layer is None:
            return dict(architecture.family.missing).get("unembedding")
        block = architecture.layers[layer]
        if kind == "resid_post" and not (architecture.has("attn_out", layer) or architecture.has("mlp_out", layer)):
            return architecture.why_not("mlp_out" if block.outputs("mlp_out") else "attn_out", layer)
        if kind == "z" and block.outputs("attn_out")[1:]:
            return "another mixer runs beside its attention"
        if kind == "scores" and block.biased_scores:
            return "its scores have a bias by position, such as ALiBi"
        rests_on = {"scores": "q", "q": "z", "z": "resid_post", "mlp_pre": "resid_post"}.get(kind)
        return rests_on and self.why_not(rests_on, layer)

    def require_sums(self) -> None:
        """Refuses unless the stream is the sum of what the embedding and the blocks' branches add to it."""
        for layer in range(len(self._architecture.blocks)):
            self._require("resid_post", layer, "The residual stream cannot be taken apart at layer {}")

    def attention(self, layer: int) -> AttentionWeights:
        layer = self._architecture.check_layer(layer)
        self._require("z", layer, "The attention of layer {} cannot be taken apart by head")
        return AttentionWeights(self._architecture, layer, self.why_not("q", layer))

    def attention_layers(self) -> list[AttentionWeights | None]:
        """For each layer. None where the mixer cannot be taken apart by head, and so is one node."""
        self.require_sums()
        layers = range(len(self._architecture.blocks))
        return [None if self.why_not("z", layer) else self.attention(layer) for layer in layers]

    def mlp(self, layer: int) -> MLPWeights:
        layer = self._architecture.check_layer(layer)
        self._require("mlp_pre", layer, "Layer {} has no MLP weights to view")
        return MLPWeights(self._architecture, layer)

    def unembedding(self) -> Unembedding:
        self._require("logits", None, "This needs logits that are read from the last residual, but they cannot be")
        return Unembedding(self._architecture)

    def shares_kv(self, layer: int) -> bool:
        """Whether a layer attends with the keys and values of an earlier one."""
        return self._architecture.layers[layer].shares_kv

    def parallel(self, layer: int) -> bool:
        """Whether a layer's MLP runs beside its mixer, and so does not read it."""
        return self._architecture.parallel(layer)

    def stream_scale(self, layer: int) -> float:
        """What multiplies the stream at the end of a block."""
        return self._architecture.layers[layer].stream_scale

    def _require(self, kind: str, layer: int | None, refusal: str) -> None:
        if reason := self.why_not(kind, layer):
            raise InterpError(f"{refusal.format(layer)}: {reason}.")

    def final_norm(self) -> Norm:
        if self._architecture.unembed is not None:
            self._require("logits", None, "The final norm cannot be read")
        return read_norm(self._architecture, self._architecture.family.final_norm, None)

    def rotary(self, length: int, layer: int) -> Rotary | None:
        """The model's own rotation of the first `length` positions in a layer; None if it has none."""
        layer = self._architecture.check_layer(layer)
        return read_rotary(
            self._architecture,
            layer,
            length,
            upcast(residual_like(self._architecture, layer)).to(self._architecture.device),
        )


def usual_scale(attention: Any, heads: HeadLayout) -> float:
    """Of the scores, where the record states none."""
    scaling = getattr(attention, "scaling", None)
    return scaling if isinstance(scaling, int | float) else heads.width**-0.5


def _linear(architecture: Architecture, path: str | None, layer: int) -> Projection:
    raw = read_linear(architecture.part(path, layer), residual_like(architecture, layer))
    return Projection(raw.weight.to(architecture.device), raw.bias.to(architecture.device))
