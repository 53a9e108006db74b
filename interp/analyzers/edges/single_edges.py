"""One edge ablated at a time, exactly. Nothing before its receiver changes, so a replay starts there."""

from collections.abc import Sequence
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
    model, changes = runs.model, np.empty((len(edges), len(runs.prompts)))
    ends = [[_site(name, model.n_layers) for name in edge.split(ARROW)] for edge in edges]
    order = sorted(range(len(ends)), key=lambda edge: ends[edge][1].layer or 0)  # a replay packs those of one layer
    needed = {_whole(site) for pair in ends for site in pair} | {f"resid_pre.{pair[1].layer}" for pair in ends}

    def changed(rows: list[int]) -> NDArray[np.float64]:
        chunk = runs.chunk(rows, sorted(needed - {f"resid_post.{model.n_layers - 1}"}))
        replay = Replay(model, chunk.prompts, [receiver for _, receiver in ends])
        score = chunk.scorer.of_logits if replay.why_plain else chunk.scorer.of_residual
        variants = chain([Variant()], (Variant([_patch(runs, chunk, *ends[edge])]) for edge in order))
        scores = finite(torch.stack([*map(score, replay.outputs(variants))]), "The metric")
        return (scores[1:] - scores[0])[np.argsort(order)]

    with progress_bar(changes.size, "verify", "run") as bar, torch.no_grad():
        for rows in runs.batches(holds=Replay.bytes_per_token(model)) if edges else ():
            changes[:, rows] = resumable_call(changed, rows)
            bar.update(len(edges) * len(rows))
    return changes


def _patch(runs: AblationRuns, chunk: Chunk, sender: Site, receiver: Site) -> Patch:
    """What the receiver computes once the sender's output is swapped for its replacement."""
    assert sender.layer is not None
    assert receiver.layer is not None
    moved, clean = chunk.difference(_whole(sender)), chunk.clean[_whole(receiver)]
    if sender.head is not None:
        moved = runs.layers[sender.layer].change(upcast(chunk.clean[_whole(sender)]), moved)[:, :, sender.head]
    if receiver.head is not None:
        attention, stream = runs.layers[receiver.layer], chunk.clean[f"resid_pre.{receiver.layer}"]
        norm, own = attention.norm, slice(receiver.head, receiver.head + 1)
        entering = (norm.normalise(stream + moved) - norm.normalise(stream)) * norm.gain
        clean = clean[:, :, receiver.head]
        moved = attention.read(receiver.kind, entering.flatten(0, 1)[None], own).view_as(clean)
    return Patch(receiver, (clean + moved).to(clean), chunk.live)


def _whole(site: Site) -> str:
    return f"{site.kind}.{site.layer}"


def _site(name: str, n_layers: int) -> Site:
    kind, *numbers = {"embed": "resid_pre.0", "logits": f"resid_post.{n_layers - 1}"}.get(name, name).split(".")
    return Site(kind, int(numbers[0]), int(numbers[1]) if numbers[1:] else None)
