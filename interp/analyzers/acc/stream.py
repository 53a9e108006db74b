"""The residual streams of some prompts as sums of components, with attention patterns and norm scales frozen.

The components are every head's message from every token, then the embedding, and each attention bias and MLP.
A mixer without heads stands where its layer's bias would, and that layer's heads carry nothing.
Writers are not centred here: every reader is, which comes to the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.acc.circuit import Node
from interp.analyzers.acc.patterns import Patterns, Rows
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.engine import (
    AttentionWeights,
    Model,
    OneDNNMatmul,
    Rotary,
    Tokenized,
    Weights,
    at_once,
    product,
    relative_gap,
    slices,
    tolerance,
    trim_heap,
    upcast,
    upload,
)
from interp.errors import InterpError

_VECTORS = 8
"""What a stream keeps for each token and layer, in vectors of `d_model`."""


def stream_bytes(model: Model, length: int) -> int:
    """What tracing one prompt holds."""
    return 4 * model.n_layers * (_VECTORS * model.d_model * length + Patterns.entries(model.n_heads, length))


def traced_layers(model: Model, weights: Weights | None = None) -> dict[int, AttentionWeights]:
    """The layers with heads. Refuses a model whose attention is not a sum of messages weighed by `softmax(q k)`."""
    weights = weights or model.weights
    weights.require_sums()
    layers = {}
    for layer in (site.layer or 0 for site in model.resolve("z.*")):
        attention = layers[layer] = weights.attention(layer)
        reason = weights.why_not("scores", layer) or _obstacle(attention, layers[min(layers)])
        if model.layers_with("extra_out") or weights.stream_scale(layer) != 1:
            reason = reason or "its block scales the stream, or adds a third branch"
        if reason:
            raise InterpError(
                f"ACC++ cannot trace layer {layer} of {model.name}: {reason}. "
                "`eap`, `attribution` and patching do not need that."
            )
    return layers


def _obstacle(attention: AttentionWeights, first: AttentionWeights) -> str | None:
    if attention.gated:
        return "a gate that depends on the destination multiplies each message"
    if attention.head_norm("v").eps is not None or attention.head_norm("q").shift is not None:
        return "it normalises its values, or centres its queries"
    return None if attention.heads == first.heads else "its heads differ in size or number from the first layer's"


@dataclass(frozen=True)
class Projected:
    """Every component below some layer, multiplied by a head's query or key weights."""

    heads: Float[Tensor, "head prompt source d_head"]
    """Each head's message from each token, before attention weighs it."""
    others: Float[Tensor, "other prompt position d_head"]

    @cached_property
    def lengths(self) -> Float[Tensor, "head prompt source"]:
        return torch.linalg.vector_norm(self.heads, dim=-1)


class TracedBatch:
    """The streams of several prompts, padded to one `width`. All of them must be rotated alike."""

    def __init__(self, model: Model, prompts: Sequence[Tokenized]) -> None:
        self.model, self.lengths = model, [len(prompt) for prompt in prompts]
        self.width, self.n_heads = max(self.lengths), model.n_heads
        # The solver works in float64, which Apple's MPS lacks.
        self.device = torch.device("cpu") if model.device.type == "mps" else model.device
        weights = self._weights = model.weights
        self.layers = traced_layers(model, weights)
        self._with_mlp = model.layers_with("mlp_out")
        self.unembedding, self.precision = weights.unembedding(), model.precision
        self._norms_heads = any(layer.head_norm("q").eps is not None for layer in self.layers.values())
        self.norms_output = any(layer.post_norm is not None for layer in self.layers.values())
        self._capture(prompts)
        self._split()
        self.is_large = at_once(stream_bytes(model, self.width), 2) == 1
        if self.is_large:
            trim_heap()
        self._rotaries: dict[int, Rotary | None] = {}
        self._keys: dict[tuple[int, ...], Projected] = {}
        self.checked: set[int] = set()
        """The prompts whose components have been seen to add up at every position."""

    def streams(self) -> list["Stream"]:
        return [Stream(self, row) for row in range(len(self.lengths))]

    def qk_circuit(self, layer: int, head: int) -> QKCircuit:
        return QKCircuit(self.layers[layer], layer, head, self.device)

    def uncapped_logits(self) -> Float[Tensor, "prompt vocab"]:
        """At each prompt's last token."""
        return self.unembedding.read(self.unembedding.norm.normalise(self.lasts[-1]))

    def rotary(self, layer: int) -> Rotary | None:
        if layer not in self._rotaries:
            own = self._weights.rotary(self.width, layer)
            self._rotaries[layer] = own and replace(own, cos=own.cos.to(self.device), sin=own.sin.to(self.device))
        return self._rotaries[layer]

    def head_scales(self, qk_circuit: QKCircuit) -> Float[Tensor, "2 prompt position"]:
        """What a norm of the queries, and one of the keys, divides this head's by."""
        if not self._norms_heads:
            return self.reach.new_ones(2, *self.reach.shape[1:])
        scales = [
            self.layers[qk_circuit.layer].head_norm(kind).scale(self.sites[f"{kind}.{qk_circuit.layer}"])[..., head]
            for kind, head in (("q", qk_circuit.head), ("k", qk_circuit.kv_head))
        ]
        return torch.stack(scales).to(self.device)

    def rows(self, prompts: Sequence[int]) -> Rows:
        """For indexing by these prompts, which are in order. Consecutive ones need no copy."""
        return (
            slice(prompts[0], prompts[-1] + 1) if prompts[-1] - prompts[0] < len(prompts) else self.indexes(prompts)[0]
        )

    def indexes(self, *lists: Sequence[int] | Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        """Lists of one shape, as tensors on the device."""
        return upload(torch.tensor(lists, dtype=torch.long), self.device).unbind()

    def project(self, qk_circuit: QKCircuit, prompts: Sequence[int]) -> tuple[Projected, Projected]:
        """The components below a head, as its query weights and its key weights see them."""
        layer, known_as = qk_circuit.layer, (qk_circuit.layer, qk_circuit.kv_head, *prompts)
        keys, self._keys = self._keys.get(known_as), {}
        both = self.through(layer, self.rows(prompts), qk_circuit.w_q if keys else qk_circuit.reader)
        queries, *fresh = map(Projected, *(one.split(len(qk_circuit.b_q), dim=-1) for one in both))
        keys = keys or fresh[0]
        if qk_circuit.head % self.layers[layer].group:  # the next head down has the same keys
            self._keys[known_as] = keys
        return queries, keys

    def through(
        self, layers: int, rows: Rows, reader: Float[Tensor, "d_model n"]
    ) -> tuple[Float[Tensor, "head prompt source n"], Float[Tensor, "other prompt position n"]]:
        """The messages and the other components of the first layers, multiplied by a reader."""
        if self._messages is not None:
            messages = product(self._messages[: layers * self.n_heads, rows], reader)
        else:
            nothing = reader.new_zeros(self.n_heads, self.values.shape[3], reader.shape[1])
            composed = torch.cat(
                [self.layers[i].compose(reader).to(reader) if i in self.layers else nothing for i in range(layers)]
            )
            values = self.values[: len(composed), rows]
            messages = (values.flatten(1, 2) @ composed).unflatten(1, values.shape[1:3])
        writers = product(self.writers[: layers + 1, rows], reader)
        others = writers.new_empty(2 * layers + 1, *writers.shape[1:])
        others[::2] = writers
        others[1::2] = (self.biases[:layers] @ reader)[:, None, None] * self.reach[
            : len(messages) : self.n_heads, rows, :, None
        ]
        for layer, written in self.mixers.items():
            if layer < layers:
                others[1 + 2 * layer] = product(written[rows], reader)
        return messages, others

    def exists(self, node: Node) -> bool:
        """False for the components that only fill the place of a part that a layer lacks."""
        if node.kind in ("head", "attn_bias"):
            return node.layer in self.layers
        return node.kind != "mlp" or node.layer in self._with_mlp

    def mixing(self, heads: int, rows: Rows, dests: Int[Tensor, "prompt n"]) -> Float[Tensor, "head prompt n source"]:
        """How much of each message of the first heads reaches the stream at these positions."""
        weights = self.patterns.into(heads, rows, dests)
        if not self.norms_output:
            return weights
        return weights.mul_(self.reach[:heads, rows].gather(2, dests.expand(heads, -1, -1))[..., None])

    def require_sum(self, parts: Tensor, whole: Tensor, size: Tensor, what: str) -> None:
        gap = relative_gap(parts, whole, size)
        if not gap <= 10 * tolerance(self.precision):
            raise InterpError(
                f"The components do not add up to {what} (off by {gap:.1e} of its size), so a circuit would be "
                "wrong. Does something outside interp change the model, such as a hook of your own?"
            )

    def _capture(self, prompts: Sequence[Tokenized]) -> None:
        """A capture holds the patterns as whole squares, so those of a long prompt take several passes."""
        model, count = self.model, self.model.n_layers
        kinds = ["resid_pre", "rot_q", "rot_k", "v", *["q", "k"] * self._norms_heads, *["z"] * self.norms_output]
        self._headless = [layer for layer in model.layers_with("attn_out") if layer not in self.layers]
        others = [
            *(f"{kind}.{layer}" for kind in kinds[1:] for layer in self.layers),
            *(f"resid_pre.{layer}" for layer in range(count)),
            *(f"attn_out.{layer}" for layer in self._headless),
            *(f"mlp_out.{layer}" for layer in self._with_mlp),
            f"resid_post.{count - 1}",
        ]
        exact = torch.promote_types(model.dtype, torch.float32)
        self.patterns = Patterns(count * self.n_heads, len(prompts), self.width, exact, self.device)
        for some in slices(count, at_once(3 * len(prompts) * self.n_heads * self.width**2 * exact.itemsize, count)):
            layers, sites = range(count)[some], others if some.stop == count else []
            wanted = [*(f"pattern.{layer}" for layer in layers if layer in self.layers), *sites]
            with OneDNNMatmul(model.device):
                acts = model.capture(list(prompts), wanted or "resid_pre.0", to=self.device)
            for layer in layers:
                nothing = torch.zeros((), dtype=exact, device=self.device).expand(self.n_heads, 1, *[self.width] * 2)
                pattern = acts[f"pattern.{layer}"].transpose(0, 1) if layer in self.layers else nothing
                self.patterns.fill(layer * self.n_heads, pattern)
            self.sites = {site: upcast(acts[site]) for site in sites}
            del acts, pattern
            if len(layers) < count:
                trim_heap()

    def _split(self) -> None:
        """Lays the captured sites out by component."""
        layers, sites, d_head, d_model = self.layers, self.sites, self.model.d_head, self.model.d_model
        count = self.model.n_layers
        residuals = [*(sites.pop(f"resid_pre.{i}") for i in range(count)), sites.pop(f"resid_post.{count - 1}")]
        ends = self.indexes(range(len(self.lengths)), [length - 1 for length in self.lengths])
        self.lasts: Float[Tensor, "layer+1 prompt d_model"] = torch.stack([stream[ends] for stream in residuals])
        self.norm_scales = {i: layer.norm.scale(residuals[i]).to(self.device) for i, layer in layers.items()}
        embedding, nothing = residuals[0], residuals[0].new_zeros(d_model)
        del residuals
        self.writers = torch.stack(
            [embedding, *(sites.pop(f"mlp_out.{i}", nothing.expand_as(embedding)) for i in range(count))]
        )
        """The embedding, then each MLP."""
        self.mixers = {layer: sites.pop(f"attn_out.{layer}") for layer in self._headless}
        self.biases = torch.stack(
            [layers[i].output_bias().to(self.device) if i in layers else nothing for i in range(count)]
        )
        shape = count * self.n_heads, len(self.lengths), self.width
        self.reach: Float[Tensor, "head prompt dest"] = embedding.new_ones(shape)
        """How much of a head's output reaches the stream: one over the scale of any norm after attention."""
        self.values: Float[Tensor, "head prompt source d_head"] = embedding.new_zeros(
            *shape, sites[f"v.{min(layers)}"].shape[-1]
        )
        # Messages cost a product with each reader for each token. Composing `W_O` with the reader costs `d_head`,
        # once for the whole batch, whose prompts have about half of their heads in common.
        few = self.width <= d_head and sum(self.lengths) <= 2 * d_head and at_once(self.reach.nbytes * d_model, 2) > 1
        blank = embedding.new_empty if len(layers) == count else embedding.new_zeros
        self._messages = blank(*shape, d_model) if few else None
        for i, layer in layers.items():
            own = slice(i * self.n_heads, (i + 1) * self.n_heads)
            values = (sites.pop(f"v.{i}") - layer.value_bias.to(self.device)).movedim(2, 0)
            self.values[own].unflatten(0, (-1, layer.group)).copy_(values[:, None])
            if self.norms_output and (scale := layer.output_scale(sites.pop(f"z.{i}"))) is not None:
                self.reach[own] /= scale.to(embedding)
            if self._messages is not None:
                self._messages[own] = layer.write(self.values[own].movedim(0, 2)).movedim(2, 0)


class Stream:
    """One prompt of a batch."""

    def __init__(self, batch: TracedBatch, row: int) -> None:
        self.batch, self.row, self.length = batch, row, batch.lengths[row]

    def last(self, layers: int) -> Float[Tensor, "d_model"]:
        """The residual at the last position after this many layers."""
        return self.batch.lasts[layers, self.row]

    def read_last(self, layers: int, direction: Float[Tensor, "d_model"]) -> Float[Tensor, "component"]:
        """Each component at the last position along one direction, in the order that `node` counts."""
        batch, rows = self.batch, slice(self.row, self.row + 1)
        messages, others = batch.through(layers, rows, direction[:, None])
        mixing = batch.mixing(len(messages), rows, *batch.indexes([[self.length - 1]]))
        parts = torch.cat([mixing.flatten() * messages.flatten(), others[:, 0, self.length - 1, 0]])
        whole = self.last(layers) * direction
        batch.require_sum(parts.sum()[None], whole.sum()[None], whole.abs().sum()[None], "the residual stream")
        return parts

    def written(self, node: Node) -> Float[Tensor, "position d_model"]:
        """What a node's component wrote at every position: for a head, its message from the node's source."""
        batch, first = self.batch, node.layer * self.batch.n_heads
        if node.kind == "mixer":
            return batch.mixers[node.layer][self.row, : self.length]
        reach = batch.reach[first, self.row, : self.length, None]
        if node.kind == "attn_bias":
            return batch.biases[node.layer] * reach
        if node.head is None:
            return batch.writers[0 if node.kind == "embed" else node.layer + 1, self.row, : self.length]
        message = batch.layers[node.layer].write(batch.values[first : first + batch.n_heads, self.row, node.src])[
            node.head
        ]
        head, source = batch.indexes([first + node.head], [node.src])
        return message.to(batch.device) * (batch.patterns.columns(head, self.row, source).T[: self.length] * reach)

    def node(self, component: int, layers: int, position: int) -> Node:
        """Components count each head's messages, then the others, then the reader's own bias."""
        n_heads, width = self.batch.n_heads, self.batch.width
        head, source = divmod(component, width)
        if head < layers * n_heads:
            return Node(head // n_heads, "head", head % n_heads, position, source)
        other = component - layers * n_heads * width
        if other in (0, 1 + 2 * layers):
            return Node(0, "qk_offset" if other else "embed", None, position, position)
        layer = (other - 1) // 2
        kind = "mlp" if not other % 2 else "mixer" if layer in self.batch.mixers else "attn_bias"
        return Node(layer, kind, None, position, position)

    def rows(self, places: Sequence[tuple[int, int, int]]) -> list[list[float]]:
        """The attention of each (layer, head, destination) to the tokens up to it."""
        batch, dests = self.batch, [dest for *_, dest in places]
        heads, at = batch.indexes([layer * batch.n_heads + head for layer, head, _ in places], dests)
        rows = batch.patterns.weights(
            heads[:, None], self.row, at[:, None], torch.arange(self.length, device=batch.device)
        )
        return [row[: dest + 1].tolist() for row, dest in zip(rows.cpu().numpy(), dests, strict=True)]
