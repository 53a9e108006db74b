"""Edge attribution: `score[u, v] = sum over positions of (replacement_u - output_u) . dF/d(in_v)`."""

from collections.abc import Callable

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.edges.replacements import SENDER_SITES
from interp.analyzers.edges.trials import LAST, Chunk, Trials
from interp.engine import FastProducts, Norm, Replace
from interp.errors import InterpError

_RECEIVER_SITES = ("q.*", "k.*", "v.*", "mlp_in.*", LAST)


def path_points(steps: int) -> list[float]:
    """Where the gradient is taken, from the replacement embedding (0) to the clean one (1)."""
    return [1.0] if steps == 1 else [step / steps for step in range(steps)]


def input_gradients(
    streams: Float[Tensor, "step ... d_model"],
    gradients: Float[Tensor, "step ... head d_head"],
    reader: Float[Tensor, "head d_model d_head"],
    norm: Norm,
) -> Float[Tensor, "head ... d_model"]:
    """The gradient of each head's own input `x`, from that of its `normalise(x) @ reader`, averaged over steps.

    With `g = reader @ gradient / scale` it is `g - x̂ (x̂ . g) / d_model`. The sum over steps is taken in the
    heads' small space, so only one tensor of `d_model` per head is ever made.
    """
    unit = norm.normalise(streams)
    scaled = gradients.to(unit) / norm.scale(streams)[..., None, None] / len(streams)
    read = (unit @ reader.transpose(0, 1).flatten(1)).view_as(scaled)
    along = (read * scaled).sum(-1) / unit.shape[-1]
    pulled = einsum(scaled.sum(0), reader, "... head d_head, head d_model d_head -> head ... d_model")
    return pulled - einsum(along, unit, "step ... head, step ... d_model -> head ... d_model")


def edge_scores(
    trials: Trials, chunk: Chunk, steps: int, on_step: Callable[[int], object]
) -> Float[Tensor, "prompt sender receiver"]:
    """The estimated change in each prompt's metric when each edge is ablated."""
    graph, last = trials.graph, len(trials.graph.receivers) - 1
    embedding, moved, differences = _differences(trials, chunk)
    runs = []
    for point in path_points(steps):
        runs.append(_gradients(trials, chunk, None if point == 1 else embedding + (1 - point) * moved))
        on_step(len(chunk.rows))

    scores = differences.new_zeros(len(chunk.rows), *graph.exists.shape)
    flat = differences.flatten(2)

    def stacked(site: str) -> Tensor:
        return torch.stack([run[site] for run in runs]).to(flat)

    def score(receivers: slice, inputs: Float[Tensor, "receiver prompt position d_model"]) -> None:
        count = int(graph.exists[:, receivers.start].sum())
        scores[:, :count, receivers] = flat[:, :count] @ inputs.flatten(2).permute(1, 2, 0)

    for index, layer in enumerate(trials.layers):
        streams = stacked(f"resid_pre.{index}")
        for kind in "qkv":
            inputs = input_gradients(streams, stacked(f"{kind}.{index}"), layer.readers[kind], layer.attention.norm)
            score(graph.received(kind, index), inputs)
        score(graph.received("mlp_in", index), stacked(f"mlp_in.{index}").mean(0)[None])
    score(slice(last, None), stacked(LAST).mean(0)[None])
    return scores


def _differences(
    trials: Trials, chunk: Chunk
) -> tuple[Tensor, Tensor, Float[Tensor, "prompt sender position d_model"]]:
    """The clean embedding, its `replacement - output`, and that of every sender. Padding holds zeros."""
    with FastProducts():
        acts = trials.model.capture(chunk.prompts, SENDER_SITES)
    assert acts.mask is not None
    exact = torch.promote_types(trials.model.dtype, torch.float32)
    rows, positions = torch.arange(len(chunk.rows))[:, None], torch.arange(acts.mask.shape[1])
    embedding = acts["resid_pre.0"].to(exact)

    def moved(site: str) -> Tensor:
        output = acts[site].to(exact)
        difference = chunk.donors.at(site, rows, positions, output) - output
        difference[~real] = 0
        return difference

    real = acts.mask
    if chunk.donors.unchanged is not None:  # equal there by construction, but for rounding
        real = real & (positions >= chunk.donors.unchanged[:, None]).to(real.device)
    differences = embedding.new_empty(len(embedding), len(trials.graph.senders), *embedding.shape[1:])
    differences[:, 0] = moved("resid_pre.0")
    for index, layer in enumerate(trials.layers):
        differences[:, trials.graph.sent("z", index)] = layer.written(moved(f"z.{index}")).transpose(0, 1)
        differences[:, trials.graph.sent("mlp_out", index)] = moved(f"mlp_out.{index}")[:, None]
    return embedding, differences[:, 0], differences


def _gradients(trials: Trials, chunk: Chunk, embedding: Tensor | None) -> dict[str, Tensor]:
    """From one run: the metric's gradient at each receiving site, and the value of each `resid_pre`."""
    model = trials.model
    edits = [] if embedding is None else [Replace("resid_pre.0", embedding)]
    with torch.enable_grad(), model.edit(edits):
        acts = model.capture(chunk.prompts, ["resid_pre.*", *_RECEIVER_SITES], grad=True)
        ends = torch.tensor([len(prompt) - 1 for prompt in chunk.prompts])
        total = chunk.scorer.of_residual(acts[LAST][torch.arange(len(ends)), ends]).sum()
    if not total.requires_grad:
        raise InterpError("eap needs the metric's gradient, but this metric has none. Compute it with torch alone.")
    receivers = [site for site in acts if not site.startswith("resid_pre")]
    gradients = torch.autograd.grad(total, [acts[site] for site in receivers])
    return {site: acts[site].detach() for site in acts} | dict(zip(receivers, gradients, strict=True))
