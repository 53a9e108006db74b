"""Held-out scores of a common space: how far the models agree, and what its shared and private parts hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.cosines import CosineScorer, Samples, ShuffledRange, cosine, estimates
from interp.analyzers.alignment.pair.holdout import Whitened
from interp.analyzers.alignment.reading.splitting import Split
from interp.analyzers.alignment.rotation import joint_rotation
from interp.progress import progress_bar
from interp.stats import Estimate, Floats, Ints

SHUFFLES = 10


@dataclass(frozen=True)
class PartScores:
    """The displacement in the `shared` and `private` parts, their `gap`, and in `all` axes."""

    fitted: dict[str, Estimate]
    shuffled: dict[str, ShuffledRange]


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """Held-out displacement, as a mean over the pairs of models. The first four are the values of `scores`."""

    displacement: float
    shared: float
    private: float
    shuffled: float
    scores: PartScores
    pairs: Floats
    by_axis: dict[str, list[float]]


def agreement(
    common: Sequence[Tensor], whitened: Sequence[Whitened], parts: Mapping[str, slice], scorer: CosineScorer, seed: int
) -> Agreement:
    """`common` holds each model's held-out rows after its rotation. The control refits all on shuffled rows."""
    generator, nulls = torch.Generator().manual_seed(seed), []
    with progress_bar(SHUFFLES, "shuffles", "") as bar:
        for _ in range(SHUFFLES):
            rotations = joint_rotation([one.shuffled(generator).fit for one in whitened]).rotations
            tests = [one.test @ own for one, own in zip(whitened, rotations, strict=True)]
            nulls.append({name: own.mean for name, own in _by_part(tests, parts, scorer).items()})
            bar.update()
    fitted = estimates(_by_part(common, parts, scorer), seed)
    shuffled = {name: ShuffledRange.of([null[name] for null in nulls]) for name in fitted}
    grid = np.eye(len(common))
    for a, b in combinations(range(len(common)), 2):
        grid[a, b] = grid[b, a] = scorer.displacement(common[a], common[b]).mean
    return Agreement(
        displacement=fitted["all"].value,
        shared=fitted["shared"].value,
        private=fitted["private"].value,
        shuffled=shuffled["all"].value,
        scores=PartScores(fitted, shuffled),
        pairs=grid,
        by_axis={"fitted": _by_axis(common).tolist(), "shuffled": _by_axis(tests).tolist()},
    )


def _by_part(tests: Sequence[Tensor], parts: Mapping[str, slice], scorer: CosineScorer) -> dict[str, Samples]:
    found = {}
    for name, axes in parts.items():
        each = [scorer.displacement(a[:, axes], b[:, axes]) for a, b in combinations(tests, 2)]
        found[name] = Samples(torch.stack([one.values for one in each]).mean(0), each[0].units)
    return found | {"gap": found["shared"] - found["private"]}


def _by_axis(tests: Sequence[Tensor]) -> Tensor:
    return torch.stack([cosine(a.T, b.T) for a, b in combinations(tests, 2)]).mean(0)


Part = Float[Tensor, "item q"]
_PERMUTATIONS = 20


def probed(fit: Part, test: Part, classes: Ints, split: Split) -> Samples:
    """Whether a linear discriminant gets each held-out item right. It has no setting to tune."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    probe = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=1e-3).fit(fit.numpy(), classes[split.fit])
    return hits(probe.predict(test.numpy()), classes, split)


def hits(guesses: Any, classes: Ints, split: Split) -> Samples:
    return Samples(torch.from_numpy(guesses == classes[split.test]).double(), split.groups[split.test, None])


@dataclass(frozen=True)
class Dependence:
    """Normalised HSIC under one kernel, and its mean with the items permuted."""

    value: float
    permuted: float


def dependence(shared: Part, private: Part, seed: int) -> dict[str, Dependence]:
    """With a `linear` and an `rbf` kernel."""
    generator, found = torch.Generator().manual_seed(seed), {}
    orders = [torch.randperm(len(shared), generator=generator) for _ in range(_PERMUTATIONS)]
    for name, kernel in (("linear", lambda x: x @ x.T), ("rbf", _rbf)):
        ours, theirs = _centred(kernel(shared)).flatten(), _centred(kernel(private))
        nulls = [float(cosine(ours, theirs[order][:, order].flatten())) for order in orders]
        found[name] = Dependence(float(cosine(ours, theirs.flatten())), float(np.mean(nulls)))
    return found


def _rbf(x: Part) -> Float[Tensor, "item item"]:
    """The bandwidth is the median distance."""
    squares = torch.cdist(x, x).square()
    return torch.exp(-squares / (2 * torch.pdist(x).median().square()).clamp_min(1e-300))


def _centred(gram: Float[Tensor, "item item"]) -> Float[Tensor, "item item"]:
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
