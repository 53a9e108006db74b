"""How well an SAE reconstructs, beside a control, summed over any number of batches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from interp.interop.saes import AttachedSAE, FeatureActivations
from interp.stats import Estimate, estimate_ratio

_GROUPS = 256
"""Texts are dealt into this many groups, which the bootstrap resamples."""
_FEWEST_GROUPS = 10
"""With fewer, a bootstrap interval is far too narrow."""


@dataclass(frozen=True)
class Reconstruction:
    """How well an SAE reconstructs some tokens."""

    tokens: int
    active_per_token: float | None
    explained_variance: Estimate | None
    control: Estimate | None


class Quality:
    """Sums an SAE's reconstruction errors, and those of its control.

    The control is the same SAE on activations whose coordinates are shuffled about their mean. That keeps
    their lengths and the SAE's size and sparsity, and removes whatever it learned about directions. Each group of
    texts has a shuffle of its own, so that resampling them also resamples the shuffles."""

    def __init__(self, sae: AttachedSAE, seed: int) -> None:
        self._sae, self._seed = sae, seed
        self._means: tuple[Tensor, Tensor] | None = None
        self._totals = torch.zeros(_GROUPS, 5, dtype=torch.float64)
        """Tokens, active features, squared error, the control's, and squared distance from the first mean."""
        self._sums = torch.zeros(_GROUPS, sae.sae_runner.d_out, dtype=torch.float64)

    @property
    def tokens(self) -> int:
        return int(self._totals[:, 0].sum())

    def add(self, found: FeatureActivations, counted: Tensor, texts: list[int]) -> None:
        """`texts` numbers the text that each row of the batch comes from."""
        if not counted.any():
            return
        if self._means is None:
            self._means = found.inputs[counted].mean(0), found.target[counted].mean(0)
        control = self._sae.reconstruct(self._shuffled(found.inputs, self._means[0], texts), found.mask)
        offsets = found.target - self._means[1]
        errors = (
            found.target - found.reconstruction,
            self._shuffled(found.target, self._means[1], texts) - control,
            offsets,
        )
        parts = [torch.ones_like(found.active), found.active, *(error.square().sum(-1) for error in errors)]
        groups = (torch.tensor(texts) % _GROUPS)[counted.nonzero()[:, 0].cpu()]
        self._totals.index_add_(0, groups, torch.stack([part[counted].cpu().double() for part in parts], 1))
        self._sums.index_add_(0, groups, offsets[counted].cpu().double())

    def summary(self) -> Reconstruction:
        used = self._totals[:, 0] > 0
        count, active, error, control, squares = self._totals[used].T
        mean = self._sums.sum(0) / max(self.tokens, 1)
        spread = squares - 2 * self._sums[used] @ mean + count * mean.square().sum()

        def explained(unexplained: Tensor) -> Estimate | None:
            if self.tokens < 2 or spread.sum() <= 0:
                return None
            share = estimate_ratio([unexplained.numpy()], [spread.numpy()], self._seed)
            if share.low is None or share.high is None or len(count) < _FEWEST_GROUPS:
                return Estimate(1 - share.value, None, None)
            return Estimate(1 - share.value, 1 - share.high, 1 - share.low)

        per_token = float(active.sum()) / self.tokens if self.tokens else None
        return Reconstruction(self.tokens, per_token, explained(error), explained(control))

    def _shuffled(self, vectors: Tensor, mean: Tensor, texts: list[int]) -> Tensor:
        orders = np.stack(
            [np.random.default_rng([self._seed, text % _GROUPS]).permutation(len(mean)) for text in texts]
        )
        return mean + (vectors - mean).take_along_dim(torch.from_numpy(orders).to(vectors.device)[:, None], -1)
