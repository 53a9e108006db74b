"""The last token's activations for paired prompts, and how well a direction tells the two sides apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.contrast.directions import top_shares
from interp.analyzers.steering.contrast.pairs import ContrastPair
from interp.engine import Model
from interp.stats import Estimate, Ranking


@dataclass(frozen=True)
class PairActivations:
    """The last token's residual at every layer, for both prompts of each pair."""

    pairs: Sequence[ContrastPair]
    values: Float[Tensor, "layer pair side d"]

    @classmethod
    def of(cls, model: Model, pairs: Sequence[ContrastPair]) -> "PairActivations":
        prompts = [side for pair in pairs for side in (pair.positive, pair.negative)]
        acts = model.capture(prompts, "resid_post.*", at=-1, to="cpu")
        return cls(pairs, acts.stack("resid_post").float().unflatten(1, (-1, 2)))

    @property
    def differences(self) -> Float[Tensor, "layer pair d"]:
        return self.values[:, :, 0] - self.values[:, :, 1]

    def within(self, level: str) -> "PairActivations":
        chosen = [index for index, pair in enumerate(self.pairs) if pair.level == level]
        return PairActivations([self.pairs[index] for index in chosen], self.values[:, chosen])


def by_layer(fit: PairActivations, test: PairActivations, seed: int) -> list[dict[str, Any]]:
    """The test AUROC of each layer's direction, and the dimensionality of its differences."""
    ranking, vectors = _ranking(test.pairs, seed), fit.differences.mean(1)
    scores = torch.einsum("lpsd,ld->lps", test.values.double(), vectors.double()).flatten(1)
    return [
        {"auroc": ranking.auroc(own.numpy()), "top_shares": top_shares(differences), "length": vector.norm()}
        for own, differences, vector in zip(scores, fit.differences, vectors, strict=True)
    ]


def bag_of_words(fit: Sequence[ContrastPair], test: Sequence[ContrastPair], seed: int) -> Estimate:
    """The test AUROC of a logistic regression on counts of tokens: what the wording alone gives away."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.pipeline import make_pipeline

    from interp.stats.logistic import Logistic

    known, held = ([side.ids for pair in pairs for side in (pair.positive, pair.negative)] for pairs in (fit, test))
    pipeline = make_pipeline(CountVectorizer(analyzer=list), Logistic(max_iter=1000))
    return _ranking(test, seed).auroc(pipeline.fit(known, [1, 0] * len(fit)).decision_function(held))


def _ranking(pairs: Sequence[ContrastPair], seed: int) -> Ranking:
    return Ranking([True, False] * len(pairs), [pair.group for pair in pairs for _ in range(2)], seed)
