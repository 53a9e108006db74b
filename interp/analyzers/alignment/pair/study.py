"""The held-out scores of one pair of sites, beside those of its controls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.alignment.cosines import KINDS, CosineScorer, Samples, ShuffledRange, centroids, estimates
from interp.analyzers.alignment.pair.holdout import Holdout, Whitened, aligned
from interp.report import Verdict
from interp.stats import ALPHA, Estimate, Ints, p_value
from interp.store import Omittable

SHUFFLES = 20
FEWEST_CLASSES = 3
Aligned = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class MapScores:
    """Each of the three cosines under the fitted map, and under each control."""

    classes: Omittable[int] = None
    """How many, where their centroids were scored."""
    fitted: dict[str, Estimate]
    rotation: dict[str, Estimate]
    """With an exact rotation of the source as the target."""
    untrained: Omittable[dict[str, Estimate]] = None
    above_untrained: Omittable[dict[str, Estimate]] = None
    shuffled: dict[str, ShuffledRange]
    shuffles: int
    p: float

    @property
    def verdict(self) -> Verdict:
        if self.p > ALPHA:
            return Verdict(False, f"Maps fitted on shuffled pairs score as high as this one (p = {self.p:.2f}).")
        if self.above_untrained is None:
            return Verdict.over("the map", {"maps of shuffled pairs": True})
        if self.above_untrained["displacement"].at_least <= 0:
            return Verdict(
                False, "An untrained target aligns about as well, so this agreement need not come from training."
            )
        return Verdict.over("the map", {"maps of shuffled pairs": True, "an untrained target": True})


@dataclass(frozen=True, kw_only=True)
class HeldOutStudy:
    """A map's scores, with what they are of."""

    sizes: dict[str, int]
    folds: Omittable[int] = None
    """Only for concepts."""
    paired_by: str
    scores: MapScores
    class_scores: MapScores | None


@dataclass(frozen=True)
class HeldOutScores:
    """Held-out vectors in the common space: under the fitted map, each control, and maps of shuffled pairs."""

    conditions: Mapping[str, Aligned]
    shuffled: list[Aligned]

    def scores(self, scorer: CosineScorer, seed: int) -> MapScores:
        samples: dict[tuple[str, str], Samples] = {}
        for condition, pair in self.conditions.items():
            samples |= {(condition, kind): one for kind, one in scorer(*pair).items()}
        if "untrained" in self.conditions and not self.cautions:  # scores of two ranks do not compare
            samples |= {("above_untrained", k): samples["fitted", k] - samples["untrained", k] for k in KINDS}
        found: dict[str, Any] = {}
        for (condition, kind), estimate in estimates(samples, seed).items():
            found.setdefault(condition, {})[kind] = estimate
        nulls = np.array([[one.mean for one in scorer(*pair).values()] for pair in self.shuffled]).T
        shuffled = dict(zip(KINDS, map(ShuffledRange.of, nulls), strict=True))
        p = p_value(found["fitted"]["displacement"].value, nulls[0])
        return MapScores(**found, shuffled=shuffled, shuffles=len(self.shuffled), p=p)

    @property
    def cautions(self) -> list[str]:
        ranks = {name: pair[0].shape[-1] for name, pair in self.conditions.items()}
        if ranks.get("untrained", ranks["fitted"]) == ranks["fitted"]:
            return []
        return [f"The untrained control has only rank {ranks['untrained']}, so its score does not compare."]

    def of_classes(self, classes: Ints, seed: int) -> MapScores | None:
        """The same for the centroids of the held-out items' classes, if there are enough."""
        if not FEWEST_CLASSES <= (count := len(set(classes))) < len(classes):
            return None

        def merged(pair: Aligned) -> Aligned:
            return centroids(pair[0], classes), centroids(pair[1], classes)

        study = HeldOutScores(
            {name: merged(pair) for name, pair in self.conditions.items()}, list(map(merged, self.shuffled))
        )
        return replace(study.scores(CosineScorer.of(np.arange(count), seed), seed), classes=count)


def shuffled_fits(a: Whitened, b: Whitened, seed: int) -> list[Aligned]:
    generator = torch.Generator().manual_seed(seed)
    return [aligned(a, b.shuffled(generator)) for _ in range(SHUFFLES)]


def conditions(
    holdout: Holdout, a: Whitened, b: Whitened, rotated: Tensor, untrained: Tensor | None
) -> dict[str, Aligned]:
    found = {"fitted": aligned(a, b), "rotation": aligned(a, holdout.whitened(rotated))}
    return found if untrained is None else found | {"untrained": aligned(a, holdout.whitened(untrained))}
