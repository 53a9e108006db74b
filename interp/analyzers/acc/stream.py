"""One prompt's residual stream as a sum of components, with attention patterns and norm scales frozen."""

from dataclasses import dataclass, replace

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.circuit import Node
from interp.engine import FastProducts, Model, Rotary, Tokenized, product, relative_gap, tolerance
from interp.errors import InterpError


@dataclass(frozen=True)
class Projected:
    """Every component below some layer, multiplied by a reader's weights."""

    heads: Float[Tensor, "head source width"]
    """Each head's message from each token, before attention weighs it."""
    others: Float[Tensor, "other position width"]


class Stream:
    """Heads are numbered through all layers. The others are the embedding, then each layer's bias and MLP.

    Writers are not centred here: every reader is, which comes to the same.
    """

    def __init__(self, model: Model, prompt: Tokenized) -> None:
        self.model, self.length = model, len(prompt)
        # The solver works in float64, which Apple's MPS lacks.
        self.device, self.precision = (
            torch.device("cpu") if model.device.type == "mps" else model.device,
            model.precision,
        )
        weights = self._weights = model.weights
        self.layers = [weights.attention(layer) for layer in range(model.n_layers)]
        embeddings = [site for site in ("embed", "pos_embed") if site in model.sites]
        kinds = ["resid_pre", "rot_q", "rot_k", "v", "pattern", "mlp_out"]
        kinds += ["q", "k"] * (self.layers[0].head_norm("q").eps is not None)
        kinds += ["z"] * (self.layers[0].post_norm is not None)
        with FastProducts():
            self._acts = model.capture(prompt, [*embeddings, *(f"{kind}.*" for kind in kinds), "resid_post.-1"])
        self.unembedding = weights.unembedding()
        self._exact = torch.promote_types(model.dtype, torch.float32)

        self.patterns: Float[Tensor, "head dest source"] = torch.cat(
            [self.site("pattern", i) for i in range(model.n_layers)]
        )
        self.mixing, divisors = self.patterns, torch.ones(model.n_layers, self.length).to(self.patterns)
        """How much of each message reaches the stream: the patterns, over the scale of any norm after attention."""
        if "z" in kinds:
            scales = (layer.output_scale(self.site("z", i)) for i, layer in enumerate(self.layers))
            divisors = torch.stack([scale.to(divisors) for scale in scales if scale is not None])
            self.mixing = self.patterns / divisors.repeat_interleave(model.n_heads, dim=0)[..., None]
        self._by_dest = self.mixing.transpose(0, 1).flatten(1)
        self._scales: dict[int, Tensor] = {}
        self._values = [
            (self.site("v", i) - layer.value_bias.to(self.device)).repeat_interleave(layer.group, dim=1)
            for i, layer in enumerate(self.layers)
        ]
        others = [torch.cat([self._acts[site].to(self.device, self._exact) for site in embeddings]).sum(0)]
        for i, layer in enumerate(self.layers):
            others += [layer.output_bias().to(self.device) / divisors[i, :, None], self.site("mlp_out", i)]
        self._others: Float[Tensor, "other position d_model"] = torch.stack(others)
        # Messages cost `length` products with each reader; composing `W_O` with it first costs `d_head`.
        self._messages = None
        if self.length <= model.d_head:
            written = [layer.write(values) for layer, values in zip(self.layers, self._values, strict=True)]
            self._messages = torch.cat([w.transpose(0, 1).to(self.device) for w in written])

    def site(self, kind: str, layer: int) -> Tensor:
        return self._acts[f"{kind}.{layer}"][0].to(self.device, self._exact)

    def residual(self, layers: int) -> Float[Tensor, "position d_model"]:
        """The stream after this many layers."""
        return self.site("resid_pre", layers) if layers < self.model.n_layers else self.site("resid_post", layers - 1)

    def project(self, layers: int, reader: Float[Tensor, "d_model width"]) -> Projected:
        """The components of the first `layers` layers, as a centred reader sees them."""
        others = product(self._others[: 1 + 2 * layers], reader)
        if self._messages is not None:
            return Projected(product(self._messages[: layers * self.model.n_heads], reader), others)
        heads = [
            einsum(values, layer.compose(reader).to(values), "source head d, head d width -> head source width")
            for layer, values in zip(self.layers[:layers], self._values, strict=False)
        ]
        return Projected(torch.cat(heads), others)

    def attend(self, messages: Float[Tensor, "head source width"]) -> Float[Tensor, "dest width"]:
        """What the first heads together deliver to each position."""
        return product(self._by_dest[:, : len(messages) * self.length], messages.flatten(0, 1))

    def norm_scale(self, layer: int) -> Float[Tensor, "position"]:
        if layer not in self._scales:
            self._scales[layer] = self.layers[layer].norm.scale(self.residual(layer)).to(self.device)
        return self._scales[layer]

    def head_scale(self, kind: str, layer: int, head: int) -> Float[Tensor, "position"]:
        """What a norm of the queries or keys divides one head's by."""
        if (norm := self.layers[layer].head_norm(kind)).eps is None:
            return torch.ones_like(self.norm_scale(layer))
        return norm.scale(self.site(kind, layer))[:, head].to(self.device)

    def rotary(self, layer: int) -> Rotary | None:
        rotary = self._weights.rotary(self.length, layer)
        return rotary and replace(rotary, cos=rotary.cos.to(self.device), sin=rotary.sin.to(self.device))

    def read_last(self, layers: int, direction: Float[Tensor, "d_model"]) -> Float[Tensor, "component"]:
        """Each component at the last position along one direction, in the order that `node` counts."""
        projected = self.project(layers, direction[:, None])
        heads = self.mixing[: len(projected.heads), -1] * projected.heads[..., 0]
        parts = torch.cat([heads.flatten(), projected.others[:, -1, 0]])
        whole = self.residual(layers)[-1] * direction
        self.require_sum(parts.sum()[None], whole.sum()[None], whole.abs().sum()[None], "the residual stream")
        return parts

    def vector(self, node: Node) -> Float[Tensor, "d_model"]:
        """What a node wrote."""
        if node.head is None:
            return self._others[0 if node.kind == "embed" else 2 * node.layer + 1 + (node.kind == "mlp"), node.dest]
        message = self.layers[node.layer].write(self._values[node.layer][node.src])[node.head]
        return message.to(self.device) * self.mixing[node.layer * self.model.n_heads + node.head, node.dest, node.src]

    def node(self, component: int, layers: int, sources: int, position: int) -> Node:
        """Components count each head's first `sources` messages, then the others, then the reader's own bias."""
        head, source = divmod(component, sources)
        if head < layers * self.model.n_heads:
            return Node(head // self.model.n_heads, "head", head % self.model.n_heads, position, source)
        other = component - layers * self.model.n_heads * sources
        if other in (0, 1 + 2 * layers):
            return Node(0, "qk_offset" if other else "embed", None, position, position)
        return Node((other - 1) // 2, "attn_bias" if other % 2 else "mlp", None, position, position)

    def attention(self, node: Node) -> float | None:
        if node.head is None:
            return None
        return float(self.patterns[node.layer * self.model.n_heads + node.head, node.dest, node.src])

    def require_sum(self, parts: Tensor, whole: Tensor, size: Tensor, what: str) -> None:
        gap = relative_gap(parts, whole, size)
        if not gap <= 10 * tolerance(self.precision):
            raise InterpError(
                f"The components do not add up to {what} (off by {gap:.1e} of its size), so a circuit would be "
                "wrong. Does something outside interp change the model, such as a hook of your own?"
            )
