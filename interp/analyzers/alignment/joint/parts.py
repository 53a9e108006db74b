"""What the shared and the private part of a model hold: whether a probe reads labels there, and how the two depend."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.cosines import Samples, cosine
from interp.analyzers.alignment.reading.splitting import Indexes, Split

Part = Float[Tensor, "item q"]
_PERMUTATIONS = 20


def probed(fit: Part, test: Part, classes: Indexes, split: Split) -> Samples:
    """Whether a linear discriminant gets each held-out item right. It has no setting to tune."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    probe = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=1e-3).fit(fit.numpy(), classes[split.fit])
    return hits(probe.predict(test.numpy()), classes, split)


def hits(guesses: Any, classes: Indexes, split: Split) -> Samples:
    return Samples(torch.from_numpy(guesses == classes[split.test]).double(), split.groups[split.test, None])


def dependence(shared: Part, private: Part, seed: int) -> dict[str, dict[str, float]]:
    """Normalised HSIC with a linear and an RBF kernel, each beside its mean with the items permuted."""
    generator, found = torch.Generator().manual_seed(seed), {}
    orders = [torch.randperm(len(shared), generator=generator) for _ in range(_PERMUTATIONS)]
    for name, kernel in (("linear", lambda x: x @ x.T), ("rbf", _rbf)):
        ours, theirs = _centred(kernel(shared)).flatten(), _centred(kernel(private))
        nulls = [float(cosine(ours, theirs[order][:, order].flatten())) for order in orders]
        found[name] = {"value": float(cosine(ours, theirs.flatten())), "permuted": float(np.mean(nulls))}
    return found


def _rbf(x: Part) -> Float[Tensor, "item item"]:
    """The bandwidth is the median distance."""
    squares = torch.cdist(x, x).square()
    return torch.exp(-squares / (2 * torch.pdist(x).median().square()).clamp_min(1e-300))


def _centred(gram: Float[Tensor, "item item"]) -> Float[Tensor, "item item"]:
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
