"""What a cast is set beside, and how each set of features is scored on items that none of them was fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import normalize

from interp.analyzers.alignment.cosines import Samples, estimates
from interp.analyzers.alignment.reading.features import Matrix
from interp.engine import at_once
from interp.report import Verdict
from interp.stats import Estimate, Ints, across_draws
from interp.store import Omittable

NEIGHBOURS = 10


def ridge(h: Matrix, u: Matrix, held: Matrix) -> Matrix:
    """The source's features as a linear map predicts them, with its penalty chosen by leaving fit rows out."""
    from sklearn.linear_model import RidgeCV

    penalties = float(h.var(0).mean()) * len(h) * torch.logspace(-6, 1, 15, dtype=torch.float64)
    fitted = RidgeCV(alphas=penalties.numpy()).fit(h.double().numpy(), u.double().numpy())
    return torch.from_numpy(fitted.predict(held.double().numpy()).reshape(len(held), -1))


def nearest(x: Matrix, groups: Ints, k: int) -> Int[Tensor, "item k"]:
    """By cosine, among the items of other groups."""
    unit, own, found = normalize(x.double(), dim=1, eps=1e-300), torch.from_numpy(groups), []
    size = at_once(48 * len(x))  # a row of cosines in float64, its mask, and what `topk` sorts
    for rows, theirs in zip(unit.split(size), own.split(size), strict=True):
        found.append((rows @ unit.T).masked_fill_(theirs[:, None] == own, -torch.inf).topk(k).indices)
    return torch.cat(found)


@dataclass(frozen=True, kw_only=True)
class NeighbourScores:
    """Each dict is by set of features. Gains are over the target, and `lead` is the cast's over each."""

    k: int
    accuracy: Omittable[dict[str, Estimate]] = None
    """With labels: of the nearest neighbour's."""
    neighbours: Omittable[dict[str, Estimate]] = None
    """With the source's features: the share of its `k` neighbours that are found."""
    accuracy_gain: Omittable[dict[str, Estimate]] = None
    neighbours_gain: Omittable[dict[str, Estimate]] = None
    lead: dict[str, Estimate]

    @property
    def gains(self) -> dict[str, Estimate]:
        """In accuracy, or without labels in neighbours."""
        return self.accuracy_gain or self.neighbours_gain or {}

    @property
    def verdict(self) -> Verdict:
        rivals = {"target": "the target alone", "shuffled": "a shuffled cache", "whitened": "whitening alone"}
        if unbeaten := [name for key, name in rivals.items() if self.lead[key].at_least <= 0]:
            return Verdict(False, f"The cast is not clearly better than {unbeaten[0]}.")
        return Verdict.over("the cast", dict.fromkeys(rivals.values(), True))


def scored(features: Mapping[str, Matrix], groups: Ints, classes: Ints | None, seed: int) -> NeighbourScores:
    """Features `[draw, item, d]` of a random control are scored by their mean."""
    k = min(NEIGHBOURS, max(len(set(groups)) // 4, 1))
    near = {
        name: torch.stack([nearest(one, groups, k) for one in x.reshape(-1, *x.shape[-2:])])
        for name, x in features.items()
    }
    samples = {}  # each `[draw, item]`
    for name, own in near.items():
        if classes is not None:
            samples["accuracy", name] = torch.from_numpy(classes[own[..., 0].numpy()] == classes).double()
        if "source" in near:
            samples["neighbours", name] = (own[..., None] == near["source"][:, :, None]).any(3).double().mean(2)
    samples |= {(f"{kind}_gain", name): values - samples[kind, "target"] for (kind, name), values in samples.items()}
    main = "neighbours" if classes is None else "accuracy"
    samples |= {("lead", name): samples[main, "cast"] - samples[main, name] for name in near}
    found: dict[str, dict[str, Estimate]] = {}
    means = {key: Samples(own.mean(0), groups[:, None]) for key, own in samples.items()}
    for (kind, name), estimate in estimates(means, seed).items():
        draws = samples[kind, name].mean(1).numpy()
        found.setdefault(kind, {})[name] = across_draws(estimate, draws) if len(draws) > 1 else estimate
    return NeighbourScores(k=k, **found)
