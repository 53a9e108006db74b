"""The residual streams of some prompts as sums of components, with attention patterns and norm scales frozen.

The components are every head's message from every token, then the embedding, and each attention bias and MLP.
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
    Model,
    OneDNNMatmul,
    Rotary,
    Tokenized,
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
        self.layers = [weights.attention(layer) for layer in range(model.n_layers)]
        self.unembedding, self.precision = weights.unembedding(), model.precision
        self._norms_heads, self.norms_output = (
            self.layers[0].head_norm("q").eps is not None,
            self.layers[0].post_norm is not None,
        )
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
            composed = torch.cat([layer.compose(reader).to(reader) for layer in self.layers[:layers]])
            values = self.values[: len(composed), rows]
            messages = (values.flatten(1, 2) @ composed).unflatten(1, values.shape[1:3])
        writers = product(self.writers[: layers + 1, rows], reader)
        others = writers.new_empty(2 * layers + 1, *writers.shape[1:])
        others[::2] = writers
        others[1::2] = (self.biases[:layers] @ reader)[:, None, None] * self.reach[
            : len(messages) : self.n_heads, rows, :, None
        ]
        return messages, others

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
        model, count = self.model, len(self.layers)
        self._embeddings = [site for site in ("embed", "pos_embed") if site in model.sites]
        kinds = [
            "resid_pre",
            "rot_q",
            "rot_k",
            "v",
            "mlp_out",
            *["q", "k"] * self._norms_heads,
            *["z"] * self.norms_output,
        ]
        others = [
            *(f"{kind}.{layer}" for kind in kinds for layer in range(count)),
            *self._embeddings,
            f"resid_post.{count - 1}",
        ]
        exact = torch.promote_types(model.dtype, torch.float32)
        self.patterns = Patterns(count * self.n_heads, len(prompts), self.width, exact, self.device)
        for some in slices(count, at_once(3 * len(prompts) * self.n_heads * self.width**2 * exact.itemsize, count)):
            layers, sites = range(count)[some], others if some.stop == count else []
            with OneDNNMatmul(model.device):
                acts = model.capture(list(prompts), [*(f"pattern.{layer}" for layer in layers), *sites], to=self.device)
            for layer in layers:
                self.patterns.fill(layer * self.n_heads, acts[f"pattern.{layer}"].transpose(0, 1))
            self.sites = {site: upcast(acts[site]) for site in sites}
            del acts
            if len(layers) < count:
                trim_heap()

    def _split(self) -> None:
        """Lays the captured sites out by component."""
        layers, sites, d_head, d_model = self.layers, self.sites, self.model.d_head, self.model.d_model
        residuals = [
            *(sites.pop(f"resid_pre.{i}") for i in range(len(layers))),
            sites.pop(f"resid_post.{len(layers) - 1}"),
        ]
        ends = self.indexes(range(len(self.lengths)), [length - 1 for length in self.lengths])
        self.lasts: Float[Tensor, "layer+1 prompt d_model"] = torch.stack([stream[ends] for stream in residuals])
        self.norm_scales = [
            layer.norm.scale(stream).to(self.device) for layer, stream in zip(layers, residuals, strict=False)
        ]
        del residuals
        embedding = torch.stack([sites.pop(site) for site in self._embeddings]).sum(0)
        self.writers = torch.stack([embedding, *(sites.pop(f"mlp_out.{i}") for i in range(len(layers)))])
        """The embedding, then each MLP."""
        self.biases = torch.stack([layer.output_bias().to(self.device) for layer in layers])
        shape = len(layers) * self.n_heads, len(self.lengths), self.width
        self.reach: Float[Tensor, "head prompt dest"] = embedding.new_ones(shape)
        """How much of a head's output reaches the stream: one over the scale of any norm after attention."""
        self.values: Float[Tensor, "head prompt source d_head"] = embedding.new_empty(*shape, d_head)
        # Messages cost a product with each reader for each token. Composing `W_O` with the reader costs `d_head`,
        # once for the whole batch, whose prompts have about half of their heads in common.
        few = self.width <= d_head and sum(self.lengths) <= 2 * d_head and at_once(self.reach.nbytes * d_model, 2) > 1
        self._messages = embedding.new_empty(*shape, d_model) if few else None
        for i, layer in enumerate(layers):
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
        return Node((other - 1) // 2, "attn_bias" if other % 2 else "mlp", None, position, position)

    def rows(self, places: Sequence[tuple[int, int, int]]) -> list[list[float]]:
        """The attention of each (layer, head, destination) to the tokens up to it."""
        batch, dests = self.batch, [dest for *_, dest in places]
        heads, at = batch.indexes([layer * batch.n_heads + head for layer, head, _ in places], dests)
        rows = batch.patterns.weights(
            heads[:, None], self.row, at[:, None], torch.arange(self.length, device=batch.device)
        )
        return [row[: dest + 1].tolist() for row, dest in zip(rows.cpu().numpy(), dests, strict=True)]
