"""A signal read through the unembedding."""

from typing import Any

import numpy as np
import torch

from interp.analyzers.acc.circuit import other_side
from interp.analyzers.acc.recomputed_signals import Signal
from interp.engine import Model

_TOKENS, _RANDOM_SIGNALS = 8, 8


@torch.no_grad()
def project(model: Model, signal: Signal, random: np.random.Generator) -> dict[str, Any]:
    """The tokens that it and its partner raise most, in standard deviations over the vocabulary.

    Any direction has a top token, so `control` is how far the top token stands out for random signals.
    """
    unembedding = model.weights.unembedding()
    drawn = (signal.at_random(random).in_stream(signal.side) for _ in range(_RANDOM_SIGNALS))
    vectors = torch.stack([signal.in_stream(signal.side), signal.in_stream(other_side(signal.side)), *drawn])
    logits = unembedding.read(torch.cat([vectors, torch.zeros_like(vectors[:1])])).cpu()
    changes = (logits[:-1] - logits[-1])[:, : len(model.tokenizer) if model.tokenizer is not None else None]
    best = ((changes - changes.mean(1, keepdim=True)) / changes.std(1, keepdim=True)).topk(
        min(_TOKENS, changes.shape[1])
    )
    found: dict[str, Any] = {
        name: {"token_ids": ids, "tokens": model.vocabulary.tokens(ids, alone=True), "deviations": values}
        for name, ids, values in zip(("signal", "partner"), best.indices.tolist(), best.values.tolist(), strict=False)
    }
    return {**found, "control": float(best.values[2:, 0].mean())}
