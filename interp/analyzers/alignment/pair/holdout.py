"""The two ways of holding data out: one split of the items, or many splits of a few concepts."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.cosines import CosineScorer
from interp.analyzers.alignment.reading.features import Matrix
from interp.analyzers.alignment.reading.splitting import Split
from interp.analyzers.alignment.rotation import procrustes
from interp.analyzers.alignment.whitening import Whitening
from interp.stats import Ints

_ALL_PAIRS_BELOW, _FOLDS = 15, 10


@dataclass(frozen=True)
class Whitened:
    """One model's features, whitened by the fit rows alone. A leading axis counts folds."""

    fit: Float[Tensor, "... item rank"]
    test: Float[Tensor, "... item rank"]

    @property
    def rank(self) -> int:
        return self.fit.shape[-1]

    def leading(self, rank: int) -> "Whitened":
        return Whitened(self.fit[..., :rank], self.test[..., :rank])

    def shuffled(self, generator: torch.Generator) -> "Whitened":
        """With the fit rows paired at random, and the held-out rows rightly."""
        return replace(self, fit=self.fit[..., torch.randperm(self.fit.shape[-2], generator=generator), :])


def aligned(a: Whitened, b: Whitened) -> tuple[Tensor, Tensor]:
    """The held-out rows of both, with `a` rotated by the map of the fit rows."""
    a, b = (side.leading(min(a.rank, b.rank)) for side in (a, b))
    return a.test @ procrustes(a.fit, b.fit), b.test


class Holdout(Protocol):
    """A way of fitting an alignment on some data and scoring it on the rest."""

    @property
    def scorer(self) -> CosineScorer: ...

    def whitened(self, x: Matrix) -> Whitened: ...


@dataclass(frozen=True)
class ItemHoldout:
    """Holds out one split of the items."""

    split: Split
    rank: int | None
    """None leaves the features as they are."""
    scorer: CosineScorer

    @classmethod
    def of(cls, split: Split, rank: int | None, seed: int) -> "ItemHoldout":
        return cls(split, rank, CosineScorer.of(split.groups[split.test], seed))

    def whitening(self, x: Matrix) -> Whitening:
        return Whitening.identity(x.shape[1]) if self.rank is None else Whitening.of(x[self.split.fit], self.rank)

    def whitened(self, x: Matrix, whitening: Whitening | None = None) -> Whitened:
        whitening = whitening or self.whitening(x)
        return Whitened(whitening(x[self.split.fit]), whitening(x[self.split.test]))


@dataclass(frozen=True)
class ConceptHoldout:
    """Holds out concepts in folds, since they are few: every pair in turn, or else a random fifth."""

    fit: Ints
    rank: int
    scorer: CosineScorer

    @classmethod
    def of(cls, count: int, rank: int, seed: int) -> "ConceptHoldout":
        if count < _ALL_PAIRS_BELOW:
            test = np.array(list(combinations(range(count), 2)))
        else:
            random = np.random.default_rng(seed)
            test = np.concatenate([random.permutation(count)[: 5 * (count // 5)] for _ in range(_FOLDS // 5)])
            test = test.reshape(_FOLDS, -1)
        return cls(np.array([np.setdiff1d(np.arange(count), held) for held in test]), rank, CosineScorer.of(test, seed))

    @staticmethod
    def fitted_on(count: int) -> int:
        return count - max(count // 5, 2)

    def whitened(self, x: Matrix) -> Whitened:
        """From each fold's Gram matrix, all folds at once."""
        centred = x.double() - x.double().mean(0)
        gram, fit, test = centred @ centred.T, torch.from_numpy(self.fit), torch.from_numpy(self.scorer.groups)
        inner, outer = gram[fit[:, :, None], fit[:, None]], gram[test[:, :, None], fit[:, None]]
        inner, outer = (part - inner.mean(1, keepdim=True) for part in (inner, outer))
        inner, outer = (part - part.mean(2, keepdim=True) for part in (inner, outer))
        squares, vectors = torch.linalg.eigh(inner)
        squares, vectors = squares.flip(1)[:, None, : self.rank], vectors.flip(2)[..., : self.rank]
        # A direction that only the held-out concepts have gets no weight in their fold.
        inverse = torch.where(squares > 1e-12 * squares[..., :1], 1 / squares, 0)
        return Whitened(vectors * (inverse > 0), outer @ vectors * inverse)
