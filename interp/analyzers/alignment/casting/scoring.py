"""What a cast is set beside, and how each set of features is scored on items that none of them was fitted on."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import normalize

from interp.analyzers.alignment.cosines import Samples, estimates
from interp.analyzers.alignment.reading.features import Matrix
from interp.analyzers.alignment.reading.splitting import Indexes
from interp.stats import across_draws

NEIGHBOURS = 10
_ROWS_AT_ONCE = 1024


def ridge(h: Matrix, u: Matrix, held: Matrix) -> Matrix:
    """The source's features as a linear map predicts them, with its penalty chosen by leaving fit rows out."""
    from sklearn.linear_model import RidgeCV

    penalties = float(h.var(0).mean()) * len(h) * torch.logspace(-6, 1, 15, dtype=torch.float64)
    fitted = RidgeCV(alphas=penalties.numpy()).fit(h.double().numpy(), u.double().numpy())
    return torch.from_numpy(fitted.predict(held.double().numpy()).reshape(len(held), -1))


def nearest(x: Matrix, groups: Indexes, k: int) -> Int[Tensor, "item k"]:
    """By cosine, among the items of other groups."""
    unit, own, found = normalize(x.double(), dim=1, eps=1e-300), torch.from_numpy(groups), []
    for rows, theirs in zip(unit.split(_ROWS_AT_ONCE), own.split(_ROWS_AT_ONCE), strict=True):
        found.append((rows @ unit.T).masked_fill_(theirs[:, None] == own, -torch.inf).topk(k).indices)
    return torch.cat(found)


def scored(features: Mapping[str, Matrix], groups: Indexes, classes: Indexes | None, seed: int) -> dict[str, Any]:
    """With labels, nearest-neighbour `accuracy`; with the source's features, the share of its `neighbours` found.
    Each also as a gain over the target. Features `[draw, item, d]` of a random control are scored by their mean."""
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
    found: dict[str, Any] = {"k": k}
    means = {key: Samples(own.mean(0), groups[:, None]) for key, own in samples.items()}
    for (kind, name), estimate in estimates(means, seed).items():
        draws = samples[kind, name].mean(1).numpy()
        found.setdefault(kind, {})[name] = across_draws(estimate, draws) if len(draws) > 1 else estimate
    return found
