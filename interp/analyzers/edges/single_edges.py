"""One edge ablated at a time, exactly. Nothing before its receiver changes, so a replay starts there."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.edges.ablation_runs import AblationRuns, Chunk, finite
from interp.analyzers.edges.graph import ARROW
from interp.analyzers.edges.replacements import SENDER_SITES
from interp.engine import Patch, Replay, Site, Variant
from interp.progress import progress_bar

_RECEIVING = ("q", "k", "v", "mlp_in")


def exact_changes(runs: AblationRuns, edges: Sequence[str]) -> NDArray[np.float64]:
    """`[edge, prompt]`: the change in the metric when each edge alone is ablated."""
    model, changes = runs.model, np.empty((len(edges), len(runs.prompts)))
    sites = [Site(kind, layer) for layer in range(model.n_layers) for kind in _RECEIVING]
    sites.append(Site("resid_post", model.n_layers - 1))

    def changed(rows: list[int]) -> NDArray[np.float64]:
        chunk = runs.chunk(rows, [*SENDER_SITES, "resid_pre.*", *sites])
        replay = Replay(model, chunk.prompts, sites)
        score = chunk.scorer.of_logits if replay.why_plain else chunk.scorer.of_residual
        clean = score(next(replay.outputs([Variant()])))
        variants = (Variant([_patch(runs, chunk, edge)]) for edge in edges)
        return np.stack([finite(score(output) - clean, "The metric") for output in replay.outputs(variants)])

    with progress_bar(changes.size, "verify", "run") as bar, torch.no_grad():
        for rows in runs.batches() if edges else ():
            changes[:, rows] = resumable_call(changed, rows)
            bar.update(len(edges) * len(rows))
    return changes


def _patch(runs: AblationRuns, chunk: Chunk, edge: str) -> Patch:
    """What the receiver computes once the sender's output is swapped for its replacement."""
    sender, receiver = (_site(name, runs.model.n_layers) for name in edge.split(ARROW))
    assert sender.layer is not None
    assert receiver.layer is not None
    moved = chunk.difference(f"{sender.kind}.{sender.layer}")
    if sender.head is not None:
        moved = runs.layers[sender.layer].moved(chunk.clean[f"z.{sender.layer}"], moved)[sender.head]
    if receiver.head is not None:
        layer, stream = runs.layers[receiver.layer], chunk.clean[f"resid_pre.{receiver.layer}"]
        reader = layer.readers[runs.graph.received(receiver.kind, 0)][receiver.head]
        moved = (layer.attention.norm.normalise(stream + moved) - layer.attention.norm.normalise(stream)) @ reader
    return Patch(receiver, (chunk.clean[receiver] + moved).to(chunk.clean[receiver]), chunk.live)


def _site(name: str, n_layers: int) -> Site:
    kind, *numbers = {"embed": "resid_pre.0", "logits": f"resid_post.{n_layers - 1}"}.get(name, name).split(".")
    return Site(kind, int(numbers[0]), int(numbers[1]) if numbers[1:] else None)
