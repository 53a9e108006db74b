"""Sweeps whose two runs read the same prompt: one with noisy embeddings, or one through another model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.counterfactual.pairs import Pair, positions_of
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.effects import SweepEffects
from interp.analyzers.patching.grid import Grid
from interp.analyzers.patching.plan import Donated, SweepPlan
from interp.analyzers.patching.rows import Rows
from interp.analyzers.patching.settings import SweepSettings
from interp.engine import At, Model, Patch, Prompt, Site, upcast, upload
from interp.errors import InterpError, located

_SAMPLED_TOKENS = 8192


@dataclass(frozen=True)
class SamePrompt(Pair):
    """A prompt paired with itself."""

    differs_at: tuple[int, ...] = (0,)
    """The positions at which the two runs part."""
    draw: int = 0

    @property
    def shared_prefix(self) -> int:
        return min(self.differs_at)


@dataclass(frozen=True)
class Noise:
    at: At
    scale: float
    draws: int


class NoisePlan(SweepPlan):
    """Causal tracing (Meng et al. 2022): restores clean activations in runs whose subject has noisy embeddings."""

    def __init__(
        self,
        settings: SweepSettings,
        reader: UnitReader,
        grid: Grid,
        prompts: Sequence[Prompt],
        window: int,
        noise: Noise,
    ) -> None:
        self._noise, self.draws = noise, noise.draws
        super().__init__(settings, reader, grid, prompts, window)
        size = self.model.vocabulary.size or 1
        sample = self.model.embeddings(range(0, size, max(size // _SAMPLED_TOKENS, 1)))
        self.noise_std = noise.scale * float(upcast(sample).std())

    def embeddings(self, rows: Rows) -> Patch:
        """A draw depends on the seed, the prompt's number and its own, and not on what else is in the batch."""
        clean = self.model.capture(rows.prompts("clean"), "embed")["embed"]
        noise, where = torch.zeros(clean.shape), torch.zeros(clean.shape[:2], dtype=torch.bool)
        for row, pair in enumerate(rows.owners):
            assert isinstance(pair, SamePrompt)
            at, random = list(pair.differs_at), np.random.default_rng([self.settings.seed, pair.index, pair.draw])
            noise[row, at] = torch.from_numpy(random.normal(0, self.noise_std or 0, (len(at), noise.shape[2]))).float()
            where[row, at] = True
        return Patch(Site("embed"), clean + upload(noise, clean.device, clean.dtype), where)

    def cautions(self, found: SweepEffects) -> list[str]:
        if self.metric != "prob" or found.corrupt is None or found.corrupt < found.clean / 2:
            return []
        return [
            f"The noise takes the answer's probability only from {found.clean:.2g} to {found.corrupt:.2g}, so there is "
            "little to restore, and the effects are shares of that small gap. Causal tracing needs a fact that the "
            "model knows from its subject."
        ]

    def _runs(self, pairs: list[Pair]) -> list[Pair]:
        runs: list[Pair] = []
        for pair in pairs:
            if self._noise.at == "subject" and "subject" not in pair.clean.spans:
                raise InterpError(
                    f"Causal tracing adds noise to the subject, and {pair.clean} names none. Give spans={{'subject': "
                    "'Eiffel Tower'}, --span subject=..., or a column span:subject; or other positions as `noise_at`."
                )
            with located(f"Prompt {pair.index}"):
                at = tuple(positions_of(pair.clean, self._noise.at))
            runs += [SamePrompt(pair.index, pair.clean, pair.clean, pair.answers, at, i) for i in range(self.draws)]
        return runs


class SourcePlan(SweepPlan):
    """Patches the activations of another version of the model into this one. That one's run counts as `clean`."""

    def __init__(
        self, settings: SweepSettings, model: Model, grid: Grid, prompts: Sequence[Prompt], window: int, source: Model
    ) -> None:
        self._source = source
        super().__init__(settings, UnitReader(model), grid, prompts, window)

    def run_other(self, rows: Rows, side: str, residual: bool) -> tuple[Tensor, bool, Donated]:
        prompts, device = rows.prompts(side), self.model.device
        logits = self._source.capture(prompts, "logits", at=["predicting"], to=device)
        return logits["logits"][logits.mask], False, dict(self._source.capture(prompts, self.sites, to=device))

    def _needs_corrupt(self, prompts: Sequence[Prompt]) -> bool:
        return False

    def _runs(self, pairs: list[Pair]) -> list[Pair]:
        return [SamePrompt(pair.index, pair.clean, pair.clean, pair.answers) for pair in pairs]
