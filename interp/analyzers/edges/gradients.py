"""Edge attribution: `score[u, v] = sum over positions of (replacement_u - output_u) . dF/d(in_v)`."""

from collections.abc import Callable

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.edges.ablation_runs import LAST, AblationRuns, Chunk, at_ends
from interp.engine import Norm, Replace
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
    read = torch.bmm(unit.flatten(0, -2).expand(len(reader), -1, -1), reader).transpose(0, 1).reshape(scaled.shape)
    along = (read * scaled).sum(-1) / unit.shape[-1]
    pulled = einsum(scaled.sum(0), reader, "... head d_head, head d_model d_head -> head ... d_model")
    for share, direction in zip(along, unit, strict=True) if norm.eps is not None else ():
        pulled.addcmul_(share.movedim(-1, 0)[..., None], direction, value=-1)
    return pulled


def edge_scores(
    runs: AblationRuns, chunk: Chunk, steps: int, on_step: Callable[[int], object]
) -> Float[Tensor, "prompt sender receiver"]:
    """The estimated change in each prompt's metric when each edge is ablated. `chunk.clean` holds the senders."""
    graph, last = runs.graph, len(runs.graph.receivers) - 1
    embedding, moved = chunk.clean["resid_pre.0"], chunk.difference("resid_pre.0")
    # Positions before the first that differs in any prompt add nothing to a score.
    tail = slice(int(chunk.live.any(0).int().argmax()), None)
    passes = []
    for point in path_points(steps):
        run = _gradients(runs, chunk, None if point == 1 else embedding + (1 - point) * moved)
        passes.append({site: value[:, tail].to(moved, copy=True) for site, value in run.items()})
        on_step(len(chunk.rows))

    differences = _differences(runs, chunk, tail).flatten(2)
    scores = differences.new_zeros(len(chunk.rows), *graph.exists.shape)

    def stacked(site: str) -> Tensor:
        return torch.stack([run[site] for run in passes])

    def score(receivers: slice, inputs: Float[Tensor, "receiver prompt position d_model"]) -> None:
        count = int(graph.exists[:, receivers.start].sum())
        scores[:, :count, receivers] = differences[:, :count] @ inputs.flatten(2).permute(1, 2, 0)

    for index, layer in enumerate(runs.layers):
        gradients = torch.cat([stacked(f"{kind}.{index}") for kind in "qkv"], dim=-2)
        inputs = input_gradients(stacked(f"resid_pre.{index}"), gradients, layer.readers, layer.attention.norm)
        score(graph.attending(index), inputs)
        score(graph.received("mlp_in", index), stacked(f"mlp_in.{index}").mean(0)[None])
    score(slice(last, None), stacked(LAST).mean(0)[None])
    return scores


def _differences(runs: AblationRuns, chunk: Chunk, positions: slice) -> Float[Tensor, "prompt sender position d_model"]:
    def moved(site: str) -> Tensor:
        return chunk.difference(site)[:, positions]

    embedding = moved("resid_pre.0")
    differences = embedding.new_empty(len(embedding), len(runs.graph.senders), *embedding.shape[1:])
    differences[:, 0] = embedding
    for index, layer in enumerate(runs.layers):
        z = chunk.clean[f"z.{index}"][:, positions]
        differences[:, runs.graph.sent("z", index)] = layer.moved(z, moved(f"z.{index}")).transpose(0, 1)
        differences[:, runs.graph.sent("mlp_out", index)] = moved(f"mlp_out.{index}")[:, None]
    return differences


def _gradients(runs: AblationRuns, chunk: Chunk, embedding: Tensor | None) -> dict[str, Tensor]:
    """From one run: the metric's gradient at each receiving site, and the value of each `resid_pre`."""
    model = runs.model
    edits = [] if embedding is None else [Replace("resid_pre.0", embedding)]
    with torch.enable_grad(), model.edit(edits):
        acts = model.capture(chunk.prompts, ["resid_pre.*", *_RECEIVER_SITES], grad=True)
        total = chunk.scorer.of_residual(at_ends(acts[LAST], chunk.prompts)).sum()
    if not total.requires_grad:
        raise InterpError("eap needs the metric's gradient, but this metric has none. Compute it with torch alone.")
    receivers = [site for site in acts if not site.startswith("resid_pre")]
    gradients = torch.autograd.grad(total, [acts[site] for site in receivers])
    return {site: acts[site].detach() for site in acts} | dict(zip(receivers, gradients, strict=True))
