"""A signal read through the unembedding."""

from dataclasses import dataclass

import numpy as np
import torch

from interp.analyzers.acc.circuit import other_side
from interp.analyzers.acc.recomputed_signals import Signal
from interp.engine import Model

_TOKENS, _RANDOM_SIGNALS = 8, 8


@dataclass(frozen=True)
class RaisedTokens:
    """The tokens that a direction raises most, in standard deviations over the vocabulary."""

    token_ids: list[int]
    tokens: list[str]
    deviations: list[float]


@dataclass(frozen=True)
class VocabularyProjection:
    """What a signal and its partner raise."""

    signal: RaisedTokens
    partner: RaisedTokens
    control: float
    """Any direction has a top token. This is how far it stands out for random signals."""


@torch.no_grad()
def project(model: Model, signal: Signal, random: np.random.Generator) -> VocabularyProjection:
    unembedding = model.weights.unembedding()
    drawn = (signal.at_random(random).in_stream(signal.side) for _ in range(_RANDOM_SIGNALS))
    vectors = torch.stack([signal.in_stream(signal.side), signal.in_stream(other_side(signal.side)), *drawn])
    logits = unembedding.read(torch.cat([vectors, torch.zeros_like(vectors[:1])])).cpu()
    changes = (logits[:-1] - logits[-1])[:, : len(model.tokenizer) if model.tokenizer is not None else None]
    deviations = (changes - changes.mean(1, keepdim=True)) / changes.std(1, keepdim=True)
    best = deviations.topk(min(_TOKENS, changes.shape[1]))
    own, partner = (
        RaisedTokens(ids, model.vocabulary.tokens(ids, alone=True), values)
        for ids, values in zip(best.indices[:2].tolist(), best.values[:2].tolist(), strict=True)
    )
    return VocabularyProjection(own, partner, float(best.values[2:, 0].mean()))
