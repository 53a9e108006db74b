"""What mean codes reveal of works and performers, scored on held-out renditions.

Pairs share renditions, and renditions share works, so intervals come from a jackknife over works: a figure is an array
that holds its value, and then its value without each group of works. The difference of two is paired.
"""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.dc_sae.catalogue import Catalogue
from interp.stats import Estimate, Ints, class_codes, split_groups

Figure = NDArray[np.float64]
FIGURES = ("work_probe", "performer_probe", "work_auc", "performer_auc")
_GROUPS, _FOLDS, _INVERSE_PENALTY = 10, 5, 10.0
_MISSING = -1


class CodeScorer:
    """Scores how well mean codes reveal works and performers. A figure that the labels do not allow is NaN."""

    def __init__(self, catalogue: Catalogue, seed: int) -> None:
        self._works = class_codes([one.work for one in catalogue.renditions])
        named = np.array([name is not None for name in catalogue.performers])
        self._performers = np.where(named, class_codes(catalogue.performers), _MISSING)
        self._held = np.array(catalogue.held_out)
        self._folds = split_groups(self._works.tolist(), [1] * _FOLDS, seed)
        works = self._works[self._held].tolist()
        groups = split_groups(works, [1] * min(_GROUPS, len(set(works))), seed)
        self._kept = np.vstack([np.ones_like(groups, bool), groups != np.unique(groups)[:, None]])
        """`[figure's entry, held-out rendition]`."""

    def ratio(self, above: Tensor, below: Tensor) -> Figure:
        """Of two sums over held-out renditions."""
        return _divided(self._kept @ above.numpy()[self._held], self._kept @ below.numpy()[self._held])

    def of_means(self, means: Tensor) -> dict[str, Figure]:
        """Probes read unit-length means, and the AUCs the cosines of centred ones."""
        unit = _narrowed(torch.nn.functional.normalize(means, dim=1)).numpy()
        centred = torch.nn.functional.normalize(means[self._held] - means[self._held].mean(0), dim=1)
        first, second = np.triu_indices(len(centred), 1)
        ranks = np.unique((centred @ centred.T).numpy()[first, second], return_inverse=True)[1]
        works, performers = self._works[self._held], self._performers[self._held]
        same_work, named = works[first] == works[second], (performers[first] >= 0) & (performers[second] >= 0)
        same_performer, kept = named & (performers[first] == performers[second]), self._kept[:, first]
        kept &= self._kept[:, second]
        return {
            "work_probe": self._work_probe(unit),
            "performer_probe": self._performer_probe(unit),
            "work_auc": _auc(ranks, same_work, kept & ~same_performer),
            "performer_auc": _auc(ranks, same_performer, kept & named & ~same_work),
        }

    def chance(self) -> dict[str, float | None]:
        works, performers = (
            len(set(one.tolist()) - {_MISSING}) for one in (self._works[~self._held], self._performers)
        )
        return {
            "work_probe": 1 / works if works > 1 else None,
            "performer_probe": 1 / performers if performers > 1 else None,
            "work_auc": 0.5,
            "performer_auc": 0.5 if performers > 1 else None,
        }

    def _work_probe(self, x: NDArray[np.float32]) -> Figure:
        """Learns from the training renditions, and names the work of the others."""
        guesses = np.full(len(x), _MISSING)
        _guess(x, self._works, ~self._held, self._held & np.isin(self._works, self._works[~self._held]), guesses)
        return self._balanced(self._works, guesses)

    def _performer_probe(self, x: NDArray[np.float32]) -> Figure:
        """Learns from other works' renditions."""
        guesses, named = np.full(len(x), _MISSING), self._performers != _MISSING
        for fold in (self._folds == number for number in range(_FOLDS)):
            _guess(x, self._performers, named & ~fold, named & fold & self._held, guesses)
        return self._balanced(self._performers, guesses)

    def _balanced(self, labels: Ints, guesses: Ints) -> Figure:
        labels, guesses = labels[self._held], guesses[self._held]
        members = (labels[:, None] == np.unique(labels)) & (guesses != _MISSING)[:, None]
        counts, right = (self._kept @ part.astype(float) for part in (members, members & (labels == guesses)[:, None]))
        return _divided((right / np.maximum(counts, 1)).sum(1), (counts > 0).sum(1))


def estimate(figure: Figure, bounds: tuple[float, float] = (-np.inf, np.inf)) -> Estimate | None:
    """With a 95% interval from Student's t."""
    from scipy.stats import t

    value, partial = float(figure[0]), figure[1:]
    if np.isnan(value):
        return None
    if len(partial) < 3 or np.isnan(partial).any():
        return Estimate(value, None, None)
    margin = float(t.ppf(0.975, len(partial) - 1) * np.sqrt((len(partial) - 1) * partial.var()))
    return Estimate(value, max(value - margin, bounds[0]), min(value + margin, bounds[1]))


def _guess(x: NDArray[np.float32], labels: Ints, learnt: NDArray[np.bool], asked: NDArray[np.bool], out: Ints) -> None:
    from interp.stats.logistic import Logistic

    if asked.any() and len(np.unique(labels[learnt])) > 1:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # many works of few renditions each
            probe = Logistic(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=1000)
            out[asked] = probe.fit(x[learnt], labels[learnt]).predict(x[asked])


def _narrowed(x: Tensor) -> Tensor:
    """The same inner products in no more columns than rows, which leaves a probe with an L2 penalty unchanged."""
    if x.shape[1] <= 2 * len(x):
        return x
    values, vectors = torch.linalg.eigh((x @ x.T).double())
    return (vectors * values.clamp(min=0).sqrt()).float()


def _auc(ranks: Ints, positive: NDArray[np.bool], counted: NDArray[np.bool]) -> Figure:
    """`counted` is `[figure's entry, pair]`. Equal scores have one rank."""
    areas, size = [], int(ranks.max(initial=0)) + 1
    for pairs in counted:
        above, below = (
            np.bincount(ranks[pairs & side], minlength=size).astype(float) for side in (positive, ~positive)
        )
        areas.append([above @ (below.cumsum() - below / 2), above.sum() * below.sum()])
    return _divided(*np.array(areas).T)


def _divided(above: NDArray[np.float64], below: NDArray[np.float64]) -> Figure:
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
