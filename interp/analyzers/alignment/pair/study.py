"""The held-out scores of one pair of sites, beside those of its controls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.alignment.cosines import KINDS, CosineScorer, Samples, centroids, estimates, over_shuffles
from interp.analyzers.alignment.pair.holdout import Holdout, Whitened, aligned
from interp.analyzers.alignment.reading.splitting import Indexes
from interp.stats import p_value

SHUFFLES = 20
FEWEST_CLASSES = 3
Aligned = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class HeldOutScores:
    """Held-out vectors in the common space: under the fitted map, each control, and maps of shuffled pairs."""

    conditions: Mapping[str, Aligned]
    shuffled: list[Aligned]

    def scores(self, scorer: CosineScorer, seed: int) -> dict[str, Any]:
        """`{condition: {cosine: estimate}}`. In place of an interval, `shuffled` has the range over its shuffles."""
        samples: dict[tuple[str, str], Samples] = {}
        for condition, pair in self.conditions.items():
            samples |= {(condition, kind): one for kind, one in scorer(*pair).items()}
        if "untrained" in self.conditions and not self.cautions:  # scores of two ranks do not compare
            samples |= {("above_untrained", k): samples["fitted", k] - samples["untrained", k] for k in KINDS}
        found: dict[str, Any] = {}
        for (condition, kind), estimate in estimates(samples, seed).items():
            found.setdefault(condition, {})[kind] = vars(estimate)
        nulls = np.array([[one.mean for one in scorer(*pair).values()] for pair in self.shuffled]).T
        found["shuffled"] = dict(zip(KINDS, map(over_shuffles, nulls), strict=True))
        return found | {
            "shuffles": len(self.shuffled),
            "p": p_value(found["fitted"]["displacement"]["value"], nulls[0]),
        }

    @property
    def cautions(self) -> list[str]:
        ranks = {name: pair[0].shape[-1] for name, pair in self.conditions.items()}
        if ranks.get("untrained", ranks["fitted"]) == ranks["fitted"]:
            return []
        return [f"The untrained control has only rank {ranks['untrained']}, so its score does not compare."]

    def of_classes(self, classes: Indexes, seed: int) -> dict[str, Any] | None:
        """The same for the centroids of the held-out items' classes, if there are enough."""
        if not FEWEST_CLASSES <= (count := len(set(classes))) < len(classes):
            return None

        def merged(pair: Aligned) -> Aligned:
            return centroids(pair[0], classes), centroids(pair[1], classes)

        study = HeldOutScores(
            {name: merged(pair) for name, pair in self.conditions.items()}, list(map(merged, self.shuffled))
        )
        return {"classes": count, **study.scores(CosineScorer.of(np.arange(count), seed), seed)}


def shuffled_fits(a: Whitened, b: Whitened, seed: int) -> list[Aligned]:
    generator = torch.Generator().manual_seed(seed)
    return [aligned(a, b.shuffled(generator)) for _ in range(SHUFFLES)]


def conditions(
    holdout: Holdout, a: Whitened, b: Whitened, rotated: Tensor, untrained: Tensor | None
) -> dict[str, Aligned]:
    found = {"fitted": aligned(a, b), "rotation": aligned(a, holdout.whitened(rotated))}
    return found if untrained is None else found | {"untrained": aligned(a, holdout.whitened(untrained))}
