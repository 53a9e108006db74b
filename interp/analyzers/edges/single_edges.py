"""One edge ablated at a time, exactly. Nothing before its receiver changes, so a replay starts there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.edges.ablation_runs import AblationRuns, Chunk, finite
from interp.analyzers.edges.graph import ARROW
from interp.engine import Patch, Replay, Site, Variant, upcast
from interp.progress import progress_bar


def exact_changes(runs: AblationRuns, edges: Sequence[str]) -> NDArray[np.float64]:
    """`[edge, prompt]`: the change in the metric when each edge alone is ablated."""
    model, changes = runs.model, np.empty((len(edges), len(runs.fed)))
    ends = [[_site(name, model.n_layers) for name in edge.split(ARROW)] for edge in edges]
    order = sorted(range(len(ends)), key=lambda edge: ends[edge][1].layer or 0)  # a replay packs those of one layer
    receivers = [site for _, receiver in ends for site in _with_gate(runs, receiver)]
    needed = {_whole(site) for site in (*(sender for sender, _ in ends), *receivers)} | {
        f"resid_pre.{pair[1].layer}" for pair in ends
    }

    def changed(rows: list[int]) -> NDArray[np.float64]:
        chunk = runs.chunk(rows, sorted(needed - {f"resid_post.{model.n_layers - 1}"}))
        forced = [replace(prompt, forced=count - 1) for prompt, count in zip(chunk.prompts, chunk.scored, strict=True)]
        replay = Replay(model, forced, receivers)
        score = chunk.scorer.of_logits if replay.why_plain else chunk.scorer.of_residual
        variants = chain([Variant()], (Variant(_patches(runs, chunk, *ends[edge])) for edge in order))
        scores = finite(torch.stack([*map(score, replay.outputs(variants))]), "The metric")
        return (scores[1:] - scores[0])[np.argsort(order)]

    with progress_bar(changes.size, "verify", "run") as bar, torch.no_grad():
        for rows in runs.batches(holds=Replay.bytes_per_token(model)) if edges else ():
            changes[:, rows] = resumable_call(changed, rows)
            bar.update(len(edges) * len(rows))
    return runs.by_prompt(changes)


def _patches(runs: AblationRuns, chunk: Chunk, sender: Site, receiver: Site) -> list[Patch]:
    """What the receiver computes once the sender's output is swapped for its replacement."""
    assert sender.layer is not None
    assert receiver.layer is not None
    moved = chunk.difference(_whole(sender))
    if sender.head is not None and (writer := runs.layers[sender.layer]):
        moved = writer.change(upcast(chunk.clean[_whole(sender)]), moved)[:, :, sender.head]
    crossed = runs.graph.layers[sender.layer : receiver.layer + (receiver.kind == "resid_post")]
    moved = moved * math.prod(block.scale for block in crossed)
    if receiver.head is None or not (attention := runs.layers[receiver.layer]):
        clean = chunk.clean[_whole(receiver)]
        return [Patch(receiver, (clean + moved).to(clean), chunk.live)]
    norm, stream, patches = attention.norm, chunk.clean[f"resid_pre.{receiver.layer}"], []
    entering = ((norm.normalise(stream + moved) - norm.normalise(stream)) * norm.gain).flatten(0, 1)[None]
    for site in _with_gate(runs, receiver):
        clean = chunk.clean[_whole(site)][:, :, receiver.head]
        change = attention.read(site.kind, entering, slice(receiver.head, receiver.head + 1)).view_as(clean)
        patches.append(Patch(site, (clean + change).to(clean), chunk.live))
    return patches


def _with_gate(runs: AblationRuns, receiver: Site) -> list[Site]:
    gated = receiver.kind == "q" and runs.graph.layers[receiver.layer or 0].gated
    return [receiver, *[replace(receiver, kind="attn_gate")] * gated]


def _whole(site: Site) -> str:
    return f"{site.kind}.{site.layer}"


def _site(name: str, n_layers: int) -> Site:
    kind, *numbers = {"embed": "resid_pre.0", "logits": f"resid_post.{n_layers - 1}"}.get(name, name).split(".")
    return Site(kind, int(numbers[0]), int(numbers[1]) if numbers[1:] else None)
