"""One prompt's residual stream as a sum of components, with attention patterns and norm scales frozen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.circuit import Node
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.engine import Model, OneDNNMatmul, Rotary, Tokenized, product, relative_gap, tolerance
from interp.errors import InterpError


@dataclass(frozen=True)
class Projected:
    """Every component below some layer, multiplied by a reader's weights."""

    heads: Float[Tensor, "head source width"]
    """Each head's message from each token, before attention weighs it."""
    others: Float[Tensor, "other position width"]


class TracedBatch:
    """One forward pass over several prompts, and the views of the weights that their streams share."""

    def __init__(self, model: Model, prompts: Sequence[Tokenized]) -> None:
        self.model, self.lengths = model, [len(prompt) for prompt in prompts]
        # The solver works in float64, which Apple's MPS lacks.
        self.device = torch.device("cpu") if model.device.type == "mps" else model.device
        weights = self._weights = model.weights
        self.layers = [weights.attention(layer) for layer in range(model.n_layers)]
        self.unembedding, self.precision = weights.unembedding(), model.precision
        self.output_biases = [layer.output_bias().to(self.device) for layer in self.layers]
        self.norms_heads = self.layers[0].head_norm("q").eps is not None
        self.embeddings = [site for site in ("embed", "pos_embed") if site in model.sites]
        kinds = ["resid_pre", "rot_q", "rot_k", "v", "pattern", "mlp_out"]
        kinds += ["q", "k"] * self.norms_heads + ["z"] * (self.layers[0].post_norm is not None)
        sites = [f"{kind}.{layer}" for kind in kinds for layer in range(model.n_layers)]
        sites += [*self.embeddings, f"resid_post.{model.n_layers - 1}"]
        with OneDNNMatmul():
            acts = model.capture(list(prompts), sites, to=self.device)
        exact = torch.promote_types(model.dtype, torch.float32)
        self.sites = {site: acts[site].to(exact) for site in sites}
        self._rotaries: dict[tuple[int, int], Rotary | None] = {}

    def streams(self) -> list["Stream"]:
        return [Stream(self, row) for row in range(len(self.lengths))]

    def qk_circuit(self, layer: int, head: int) -> QKCircuit:
        return QKCircuit(self.layers, layer, head, self.device)

    def uncapped_logits(self) -> Float[Tensor, "prompt vocab"]:
        """At each prompt's last token."""
        final = self.sites[f"resid_post.{len(self.layers) - 1}"]
        last = torch.stack([final[row, length - 1] for row, length in enumerate(self.lengths)])
        return self.unembedding.read(self.unembedding.norm.normalise(last))

    def rotary(self, length: int, layer: int) -> Rotary | None:
        if (length, layer) not in self._rotaries:
            own = self._weights.rotary(length, layer)
            self._rotaries[length, layer] = own and replace(
                own, cos=own.cos.to(self.device), sin=own.sin.to(self.device)
            )
        return self._rotaries[length, layer]


class Stream:
    """One prompt's residual stream by component: the heads of all layers, the embedding, and each bias and MLP.

    Writers are not centred here: every reader is, which comes to the same.
    """

    def __init__(self, batch: TracedBatch, row: int) -> None:
        self.batch, self._row, self.length = batch, row, batch.lengths[row]
        self.model, self.device, self.precision = batch.model, batch.device, batch.precision
        self.layers, self.unembedding = batch.layers, batch.unembedding
        model = self.model
        self._n_heads = model.n_heads

        self.patterns: Float[Tensor, "head dest source"] = torch.cat(
            [self.site("pattern", i) for i in range(model.n_layers)]
        )
        self.mixing, divisors = self.patterns, torch.ones(model.n_layers, self.length).to(self.patterns)
        """How much of each message reaches the stream: the patterns, over the scale of any norm after attention."""
        if self.layers[0].post_norm is not None:
            scales = (layer.output_scale(self.site("z", i)) for i, layer in enumerate(self.layers))
            divisors = torch.stack([scale.to(divisors) for scale in scales if scale is not None])
            self.mixing = self.patterns / divisors.repeat_interleave(model.n_heads, dim=0)[..., None]
        self._by_dest = self.mixing.transpose(0, 1).flatten(1)
        self._scales: dict[int, Tensor] = {}
        values = [
            (self.site("v", i) - layer.value_bias.to(self.device)).repeat_interleave(layer.group, dim=1)
            for i, layer in enumerate(self.layers)
        ]
        self._values: Float[Tensor, "head source d_head"] = torch.cat([value.transpose(0, 1) for value in values])
        others = [torch.stack([batch.sites[site][row, : self.length] for site in batch.embeddings]).sum(0)]
        for i, bias in enumerate(batch.output_biases):
            others += [bias / divisors[i, :, None], self.site("mlp_out", i)]
        self._others: Float[Tensor, "other position d_model"] = torch.stack(others)
        # Messages cost `length` products with each reader. Composing `W_O` with the reader costs `d_head`, once for
        # the whole batch, whose prompts have about half of their heads in common.
        self._messages = None
        if self.length <= model.d_head and sum(batch.lengths) <= 2 * model.d_head:
            written = [layer.write(value) for layer, value in zip(self.layers, values, strict=True)]
            self._messages = torch.cat([w.transpose(0, 1).to(self.device) for w in written])

    def site(self, kind: str, layer: int) -> Tensor:
        value = self.batch.sites[f"{kind}.{layer}"][self._row]
        return value[:, : self.length, : self.length] if kind == "pattern" else value[: self.length]

    def residual(self, layers: int) -> Float[Tensor, "position d_model"]:
        """The stream after this many layers."""
        return self.site("resid_pre", layers) if layers < len(self.layers) else self.site("resid_post", layers - 1)

    def project(self, qk_circuit: QKCircuit) -> Projected:
        """The components below a head, as its query and key weights see them."""
        heads, others = (
            qk_circuit.layer * self._n_heads,
            product(self._others[: 1 + 2 * qk_circuit.layer], qk_circuit.reader),
        )
        if self._messages is not None:
            return Projected(product(self._messages[:heads], qk_circuit.reader), others)
        return Projected(self._values[:heads] @ qk_circuit.composed, others)

    def attend(self, messages: Float[Tensor, "head source width"]) -> Float[Tensor, "dest width"]:
        """What the first heads together deliver to each position."""
        return product(self._by_dest[:, : len(messages) * self.length], messages.flatten(0, 1))

    def norm_scale(self, layer: int) -> Float[Tensor, "position"]:
        if layer not in self._scales:
            self._scales[layer] = self.layers[layer].norm.scale(self.residual(layer)).to(self.device)
        return self._scales[layer]

    def head_scales(self, qk_circuit: QKCircuit) -> Float[Tensor, "2 position"]:
        """What a norm of the queries, and one of the keys, divides this head's by."""
        if not self.batch.norms_heads:
            return self.patterns.new_ones(2, self.length)
        scales = [
            self.layers[qk_circuit.layer].head_norm(kind).scale(self.site(kind, qk_circuit.layer))[:, head]
            for kind, head in (("q", qk_circuit.head), ("k", qk_circuit.kv_head))
        ]
        return torch.stack(scales).to(self.device)

    def rotary(self, layer: int) -> Rotary | None:
        return self.batch.rotary(self.length, layer)

    def read_last(self, layers: int, direction: Float[Tensor, "d_model"]) -> Float[Tensor, "component"]:
        """Each component at the last position along one direction, in the order that `node` counts."""
        count = layers * self._n_heads
        if self._messages is not None:
            messages = self._messages[:count] @ direction
        else:
            composed = torch.cat([layer.compose(direction[:, None]).to(direction) for layer in self.layers[:layers]])
            messages = (self._values[:count] * composed.mT).sum(-1)
        heads = self.mixing[:count, -1] * messages
        parts = torch.cat([heads.flatten(), self._others[: 1 + 2 * layers, -1] @ direction])
        whole = self.residual(layers)[-1] * direction
        self.require_sum(parts.sum()[None], whole.sum()[None], whole.abs().sum()[None], "the residual stream")
        return parts

    def written(self, node: Node) -> Float[Tensor, "position d_model"]:
        """What a node's component wrote at every position: for a head, its message from the node's source."""
        if node.head is None:
            return self._others[0 if node.kind == "embed" else 2 * node.layer + 1 + (node.kind == "mlp")]
        first = node.layer * self._n_heads
        message = self.layers[node.layer].write(self._values[first : first + self._n_heads, node.src])[node.head]
        return message.to(self.device) * self.mixing[first + node.head, :, node.src, None]

    def node(self, component: int, layers: int, sources: int, position: int) -> Node:
        """Components count each head's first `sources` messages, then the others, then the reader's own bias."""
        head, source = divmod(component, sources)
        if head < layers * self._n_heads:
            return Node(head // self._n_heads, "head", head % self._n_heads, position, source)
        other = component - layers * self._n_heads * sources
        if other in (0, 1 + 2 * layers):
            return Node(0, "qk_offset" if other else "embed", None, position, position)
        return Node((other - 1) // 2, "attn_bias" if other % 2 else "mlp", None, position, position)

    def row(self, layer: int, head: int, dest: int) -> Float[Tensor, "source"]:
        return self.patterns[layer * self._n_heads + head, dest, : dest + 1]

    def attention(self, node: Node) -> float | None:
        if node.head is None:
            return None
        return float(self.patterns[node.layer * self._n_heads + node.head, node.dest, node.src])

    def require_sum(self, parts: Tensor, whole: Tensor, size: Tensor, what: str) -> None:
        gap = relative_gap(parts, whole, size)
        if not gap <= 10 * tolerance(self.precision):
            raise InterpError(
                f"The components do not add up to {what} (off by {gap:.1e} of its size), so a circuit would be "
                "wrong. Does something outside interp change the model, such as a hook of your own?"
            )
