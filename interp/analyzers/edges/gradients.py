"""Edge attribution: `score[u, v] = sum over positions of (replacement_u - output_u) . dF/d(in_v)`.

A long prompt is differentiated a few layers at a time, and scored a few positions at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.edges.ablation_runs import LAST, AblationRuns, Chunk
from interp.analyzers.edges.graph import EdgeGraph
from interp.engine import (
    Activations,
    AttentionWeights,
    Model,
    OneDNNMatmul,
    Replace,
    Tokenized,
    at_once,
    slices,
    trim_heap,
)
from interp.errors import InterpError

Gradients = dict[str, Tensor]
"""From one run: the metric's gradient at each receiving site, and the value of each `resid_pre`."""


@dataclass(frozen=True)
class EdgeScores:
    """For the prompts of one chunk."""

    scores: Float[Tensor, "prompt sender receiver"]
    """The estimated change in the metric when each edge is ablated."""
    chunk: Chunk
    empty: Float[Tensor, "prompt"]
    """The metric with every edge ablated. The last residual is then the sum of the replacements, and needs no pass."""


def path_points(steps: int) -> list[float]:
    """Where the gradient is taken, from the replacement embedding (0) to the clean one (1)."""
    return [1.0] if steps == 1 else [step / steps for step in range(steps)]


def gradient_bytes(model: Model) -> int:
    """What the `Gradients` of one run take for each token."""
    heads = (model.n_heads + 2 * model.n_kv_heads) * model.d_head if model.layers_with("z") else 0
    width = 2 * model.d_model + heads
    return model.n_layers * width * max(model.dtype.itemsize, 4)


def edge_scores(runs: AblationRuns, rows: list[int], steps: int, on_step: Callable[[int], object]) -> EdgeScores:
    model, graph, prompts = runs.model, runs.graph, [runs.fed[row].pair.clean for row in rows]
    length = max(map(len, prompts))
    layer_bytes = 1.4 * len(rows) * model.footprint.layer(length)
    shares_kv = any(block.shares_kv for block in graph.layers)  # its gradient goes around the stream between layers
    segments = slices(model.n_layers, model.n_layers if shares_kv else at_once(layer_bytes, model.n_layers))
    together = at_once(model.n_layers * layer_bytes + 2 * len(rows) * model.vocabulary.logit_bytes, steps)
    forward: list[Activations] = []
    if steps == 1 and len(segments) == 1:  # the pass that is differentiated is the clean one
        forward.append(_forward(model, graph, prompts, None, segments[0], graph.sender_sites))
    chunk = runs.chunk(
        rows, graph.sender_sites, {site: value.detach() for site, value in forward[0].items()} if forward else None
    )
    embedding, moved = chunk.clean["resid_pre.0"], chunk.difference("resid_pre.0")
    # Positions before the first that differs in any prompt add nothing to a score.
    tail = slice(int(chunk.live.any(0).int().argmax()), length)
    scores, points = moved.new_zeros(len(rows), *runs.graph.exists.shape), path_points(steps)
    for group in slices(steps, at_once(2 * len(rows) * length * gradient_bytes(model), steps)):
        passes = []
        for some in slices(len(points[group]), together):
            starts = [embedding + (1 - point) * moved for point in points[group][some]]
            passes += _gradients(
                model, graph, chunk, None if steps == 1 else torch.cat(starts), segments, tail, forward
            )
            on_step(len(rows) * len(starts))
        last = chunk.clean[LAST].to(scores, copy=True)
        for tile in slices(length - tail.start, at_once(3 * len(rows) * runs.sender_bytes)):
            positions = slice(tail.start + tile.start, tail.start + tile.stop)
            last[:, positions] += _add_scores(scores, runs, chunk, passes, positions, tile)
            if segments[1:]:
                trim_heap()
    return EdgeScores(scores / steps, chunk, chunk.scorer.of_residual(chunk.at_ends(last)))


def input_gradients(
    attention: AttentionWeights,
    kind: str,
    streams: Float[Tensor, "step token d_model"],
    gradients: Float[Tensor, "step token head d_head"],
) -> Float[Tensor, "head token d_model"]:
    """The gradient of each head's own input `x`, from that of its `q`, `k` or `v`, summed over steps.

    With `g = reader @ gradient / scale` it is `g - x̂ (x̂ . g) / d_model`. The sum over steps is taken in the
    heads' small space, so only one tensor of `d_model` per head is ever made.
    """
    norm = attention.norm
    unit = norm.normalise(streams)
    scaled = gradients.to(unit) / norm.scale(streams)[..., None, None]
    pulled = norm.centre(attention.pull_back(kind, scaled.sum(0).transpose(0, 1)).mul_(norm.gain))
    if norm.eps is None:
        return pulled
    if len(unit) == 1:
        along = torch.einsum("htd,std->sht", pulled, unit)
    else:
        read = attention.read(kind, (unit * norm.gain).flatten(0, 1)[None]).unflatten(1, unit.shape[:2])
        along = (read.transpose(0, 1) * scaled.transpose(1, 2)).sum(-1)
    for share, direction in zip(along / unit.shape[-1], unit, strict=True):
        pulled.addcmul_(share[..., None], direction, value=-1)
    return pulled


def _add_scores(
    scores: Float[Tensor, "prompt sender receiver"],
    runs: AblationRuns,
    chunk: Chunk,
    passes: list[Gradients],
    positions: slice,
    tile: slice,
) -> Float[Tensor, "prompt position d_model"]:
    """Adds the scores of these positions, which are this `tile` of the passes. Returns the sum of the differences."""
    graph, differences = runs.graph, _differences(runs, chunk, positions)

    def add(receivers: slice, inputs: Float[Tensor, "receiver token d_model"]) -> None:
        count, by_prompt = int(graph.exists[:, receivers.start].sum()), inputs.reshape(len(inputs), len(scores), -1)
        scores[:, :count, receivers] += differences[:, :count].flatten(2) @ by_prompt.permute(1, 2, 0)

    def stacked(site: str) -> Tensor:
        return torch.stack([run[site][:, tile] for run in passes]).flatten(1, 2).to(scores)

    for layer, (attention, block) in enumerate(zip(runs.layers, graph.layers, strict=True)):
        if attention is not None and "q" in block.receivers:
            streams, kinds = stacked(f"resid_pre.{layer}"), (*"qkv", *["attn_gate"] * block.gated)
            inputs = [input_gradients(attention, kind, streams, stacked(f"{kind}.{layer}")) for kind in kinds]
            if block.gated:
                inputs[0] += inputs.pop()
            add(graph.attending(layer), torch.cat(inputs))
        for kind in (kind for kind, heads in block.receivers.items() if heads is None):
            add(graph.received(kind, layer), stacked(f"{kind}.{layer}").sum(0)[None])
        if block.scale != 1:
            differences[:, : graph.sent(list(block.senders)[-1], layer).stop] *= block.scale
    add(slice(len(graph.receivers) - 1, None), stacked(LAST).sum(0)[None])
    return differences.sum(1)


def _differences(runs: AblationRuns, chunk: Chunk, positions: slice) -> Float[Tensor, "prompt sender position d_model"]:
    embedding = chunk.difference("resid_pre.0", positions)
    differences = embedding.new_empty(len(embedding), len(runs.graph.senders), *embedding.shape[1:])
    differences[:, 0] = embedding
    for layer, (attention, block) in enumerate(zip(runs.layers, runs.graph.layers, strict=True)):
        for kind in block.senders:
            by, senders = chunk.difference(f"{kind}.{layer}", positions), runs.graph.sent(kind, layer)
            if kind == "z" and attention is not None:
                z = chunk.clean[f"z.{layer}"][:, positions]
                differences[:, senders] = attention.change(z.to(by), by).transpose(1, 2)
            else:
                differences[:, senders] = by[:, None]
    return differences


def _forward(
    model: Model,
    graph: EdgeGraph,
    prompts: Sequence[Tokenized],
    embedding: Tensor | None,
    layers: slice,
    also: Sequence[str] = (),
) -> Activations:
    """A pass whose graph covers only these layers, and which ends after them."""
    sites = [site for i in range(layers.start, layers.stop) for site in (f"resid_pre.{i}", *graph.receiver_sites(i))]
    end = LAST if layers.stop == model.n_layers else f"resid_post.{layers.stop - 1}"
    edits = [] if embedding is None else [Replace("resid_pre.0", embedding)]
    with torch.enable_grad(), model.edit(edits), OneDNNMatmul(model.device):
        return model.capture(prompts, [*sites, end, *also], grad=True)


def _gradients(
    model: Model,
    graph: EdgeGraph,
    chunk: Chunk,
    embedding: Tensor | None,
    segments: list[slice],
    tail: slice,
    forward: list[Activations],
) -> list[Gradients]:
    """For each run whose embeddings are stacked here, from the last segment of layers to the first.

    A pass that is in `forward` already is used up.
    """
    found: Gradients = {}
    arriving, size = None, len(chunk.prompts)
    prompts = chunk.prompts * (1 if embedding is None else len(embedding) // size)
    for layers in reversed(segments):
        acts = forward.pop() if forward else _forward(model, graph, prompts, embedding, layers)
        receivers = [site for layer in range(layers.start, layers.stop) for site in graph.receiver_sites(layer)]
        if arriving is None:
            output, receivers = _total(chunk, acts), [*receivers, LAST]
        else:
            output = acts[f"resid_post.{layers.stop - 1}"]
        inputs = [acts[site] for site in (f"resid_pre.{layers.start}", *receivers)]
        arriving, *gradients = torch.autograd.grad(output, inputs, arriving)
        streams = {f"resid_pre.{i}": acts[f"resid_pre.{i}"].detach() for i in range(layers.start, layers.stop)}
        found |= {
            site: value[:, tail].clone() for site, value in (*streams.items(), *zip(receivers, gradients, strict=True))
        }
        del acts, output, inputs, gradients, streams  # before the next segment's graph is built
        if segments[1:]:
            trim_heap()
    return [{site: value[run] for site, value in found.items()} for run in slices(len(prompts), size)]


def _total(chunk: Chunk, acts: Mapping[str, Tensor]) -> Float[Tensor, ""]:
    with torch.enable_grad():
        runs = acts[LAST].split(len(chunk.prompts))
        total = torch.stack([chunk.scorer.of_residual(chunk.at_ends(run)) for run in runs]).sum()
    if not total.requires_grad:
        raise InterpError("eap needs the metric's gradient, but this metric has none. Compute it with torch alone.")
    return total
