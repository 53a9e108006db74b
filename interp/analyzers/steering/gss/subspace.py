"""One site's fit, from which the steer of any rank is cut, and the controls that take the method apart."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.steer import Hidden, Steer, Strength
from interp.analyzers.steering.gss import closed_form
from interp.analyzers.steering.gss.closed_form import Columns
from interp.analyzers.steering.gss.edit import GatedSteer, gated_steer
from interp.analyzers.steering.gss.statistics import Moments
from interp.engine import Feed, upcast


@dataclass(frozen=True)
class Subspace:
    """The closed-form fit at one site."""

    site: str
    memorised: Moments
    background: Moments
    clean: Float[Tensor, "token d"]
    """Other clean tokens than the background's, which set the thresholds."""
    quantile: float
    run: int
    largest_rank: int

    def steer(self, rank: int) -> GatedSteer:
        return self._gated(*(columns[:, :rank] for columns in self._solution))

    def controls(self, fitted: GatedSteer, step: float, seed: int) -> dict[str, Steer]:
        """`step` is the mean length of the fitted steer's change to a memorised token."""
        signal = self.memorised.second
        rank, identity = fitted.probes.shape[1], torch.eye(fitted.width, dtype=signal.dtype, device=signal.device)
        random = torch.randn(fitted.width, rank, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        raw_probes, raw_steers = closed_form.probes_and_steers(signal, identity, rank)
        away = torch.nn.functional.normalize(self.background.first - self.memorised.first, dim=0)
        return {
            "opposite": replace(fitted, steers=-fitted.steers),
            "no_gate": replace(fitted, thresholds=torch.zeros_like(fitted.thresholds)),
            "random_probes": self._gated(random, fitted.steers).at_strength(fitted.strength),
            "no_whitening": self._gated(raw_probes, raw_steers).at_strength(fitted.strength),
            "mean_difference": _Constant(self.site, strength=step, vector=away.float().cpu()),
        }

    @property
    def _covariance(self) -> Tensor:
        return closed_form.regularised(self.background.second)

    @cached_property
    def _solution(self) -> tuple[Columns, Columns]:
        return closed_form.probes_and_steers(self.memorised.second, self._covariance, self.largest_rank)

    def _gated(self, probes: Columns, steers: Columns) -> GatedSteer:
        probes = closed_form.unit_on(probes.to(self.background.second), self._covariance).cpu()
        thresholds = closed_form.thresholds(self.clean, probes, self.quantile)
        return gated_steer(
            self.site,
            self.run,
            probes=probes.float().contiguous(),
            steers=steers.float().cpu().contiguous(),
            thresholds=thresholds.float(),
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Constant(Steer):
    vector: Float[Tensor, "d"]

    @property
    def width(self) -> int:
        return len(self.vector)

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        return (h + strength * (feed.positions > 0).to(h)[..., None] * self.vector.to(h)).to(hidden.dtype)
