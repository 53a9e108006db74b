"""The activations of paired prompts, the directions between them, and how well those tell the two sides apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.contrast.pairs import ContrastPair
from interp.engine import Model
from interp.stats import Estimate, Ranking, class_codes, p_value

TOP = (1, 2, 4, 8)
_PERMUTATIONS = 2000


def top_shares(differences: Float[Tensor, "pair d"]) -> list[float | None]:
    """The share of the uncentred differences' energy in their first 1, 2, 4 and 8 singular vectors."""
    energy = torch.linalg.svdvals(differences.double()).square()
    return [float(energy[:count].sum() / energy.sum()) if energy.any() else None for count in TOP]


def sign_flipped(differences: Float[Tensor, "pair d"], count: int, seed: int) -> Float[Tensor, "count d"]:
    """Mean differences after swapping the two sides of randomly chosen pairs."""
    signs = torch.randint(2, (count, len(differences)), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return signs.to(differences) @ differences / len(differences)


def cosines(vectors: Float[Tensor, "level d"]) -> Float[Tensor, "level level"]:
    units = torch.nn.functional.normalize(vectors.double(), dim=-1)
    return units @ units.T


@dataclass(frozen=True)
class Organisation:
    """How far the directions group by one factor."""

    gain: float
    """The mean cosine of directions that share a factor's level, minus that of directions that do not."""
    p: float
    """The share of shuffles of the levels over the directions that gain as much."""


def organisation(similarity: Float[Tensor, "level level"], levels: Sequence[str], seed: int) -> Organisation | None:
    """None unless some directions share a level and some do not."""
    first, second = np.triu_indices(len(levels), 1)
    values, codes = similarity.numpy()[first, second], class_codes(levels)

    def gain(assigned: np.ndarray) -> float:
        shared = assigned[first] == assigned[second]
        return float(values[shared].mean() - values[~shared].mean())

    if not 1 < len(set(levels)) < len(levels):
        return None
    random, observed = np.random.default_rng(seed), gain(codes)
    nulls = [gain(random.permutation(codes)) for _ in range(_PERMUTATIONS)]
    return Organisation(observed, p_value(observed, nulls))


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


@dataclass(frozen=True)
class LayerDirection:
    """The test AUROC of one layer's direction, the dimensionality of its differences, and its length."""

    auroc: Estimate
    top_shares: list[float | None]
    length: float


def by_layer(fit: PairActivations, test: PairActivations, seed: int) -> list[LayerDirection]:
    ranking, vectors = _ranking(test.pairs, seed), fit.differences.mean(1)
    scores = torch.einsum("lpsd,ld->lps", test.values.double(), vectors.double()).flatten(1)
    return [
        LayerDirection(ranking.auroc(own.numpy()), top_shares(differences), float(vector.norm()))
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
