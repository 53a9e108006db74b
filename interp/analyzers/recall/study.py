"""The synthetic study of Lee and Kim on one trained model: probes against patching, the chain, and scrubbing."""

from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeInt

from interp.analyzers.base.settings import checked
from interp.analyzers.recall.collisions import FactTable
from interp.analyzers.recall.measurements import LEAST_POINTS, Effects, Points, Probed, probe, scrubbing_test
from interp.analyzers.recall.study_view import (
    CollisionFindings,
    CollisionResult,
    ModuleEdge,
    ModuleEffect,
    PatchEffects,
    ProbeAccuracy,
)
from interp.analyzers.recall.two_blocks import MODULES, TwoBlocks
from interp.engine import Model, OneDNNMatmul, load, token_budget
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Estimate, estimate_mean, estimate_ratio

_READINGS = {"strict": True, "recomputed": False}


@checked
@dataclass(frozen=True, kw_only=True)
class CollisionStudy:
    """`CollisionStudy().run(network, table)` analyses a `TwoBlocks` that was trained on the table."""

    pairs: Annotated[int, Field(ge=2)] = 200
    scrubbed: Annotated[int, Field(ge=2)] = 2000
    """The inputs of the scrubbing test."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "collisions"

    def run(self, network: TwoBlocks, table: FactTable) -> CollisionResult:
        if not isinstance(network, TwoBlocks) or not network.fits(table):
            raise InterpError(
                "The study takes a `TwoBlocks(table)` and that table. For other models, use localisation."
            )
        model = load(network)
        with OneDNNMatmul(model.device):
            patches, (accuracy, probed) = self._patches(model, table), self._probes(model, table)
            scrubbing = scrubbing_test(model, table, self.scrubbed, self.seed)
        findings = CollisionFindings(
            **vars(patches),
            table=table,
            accuracy=accuracy,
            probes={
                name: ProbeAccuracy(
                    found.balanced(found.correct, self.seed),
                    found.balanced(found.shuffled, self.seed),
                    estimate_mean(found.correct, seed=self.seed),
                )
                for name, found in probed.items()
            },
            probe_gaps=[
                probed[mlp].balanced(probed[mlp].correct - probed[attention].correct, self.seed)
                for attention, mlp in zip(MODULES[::2], MODULES[1::2], strict=True)
            ],
            scrubbing=scrubbing,
        )
        untrained = f"The model knows only {accuracy:.0%} of this table. Was it trained, and on this one?"
        return CollisionResult.of(self, model, [], findings, cautions=[untrained] if accuracy < 0.5 else [])

    def _probes(self, model: Model, table: FactTable) -> tuple[float, dict[str, Probed]]:
        """The model's own accuracy, and a probe after each module."""
        facts, sites = torch.arange(len(table)), [f"after.{name}" for name in MODULES]
        inputs = table.inputs(facts, torch.Generator().manual_seed(self.seed)).to(model.device)
        chunks = []
        for chunk in inputs.split(max(4 * token_budget(model.device) // table.length, 1)):
            acts = model.capture(chunk, [*sites, "readout"])
            chunks.append([*(acts[site][:, -1].clone() for site in sites), acts["readout"]])
        *residuals, logits = map(torch.cat, zip(*chunks, strict=True))
        probed = {}
        with progress_bar(len(MODULES), "probes", "probe") as bar:
            for name, residual in zip(MODULES, residuals, strict=True):
                probed[name] = probe(residual.float().cpu().numpy(), table.answer(facts).numpy(), self.seed)
                bar.update()
        return float((logits.argmax(-1).cpu() == table.answer(facts)).double().mean()), probed

    def _patches(self, model: Model, table: FactTable) -> PatchEffects:
        def mean(points: Points) -> Estimate:
            return estimate_mean(points, seed=self.seed)

        def share(above: list[Points], below: list[Points]) -> Estimate | None:
            divisible = all(points.mean() >= LEAST_POINTS for points in below)
            return estimate_ratio(above, below, self.seed) if divisible else None

        pairs = table.pairs(self.pairs, torch.Generator().manual_seed(self.seed)).to(model.device)
        effects, control = Effects(model, pairs), Effects(model, pairs, control=True)
        modules = {name: effects.module(name) for name in MODULES}
        edges = {
            (sender, receiver, reading): effects.edge(sender, receiver, strict)
            for sender, receiver in combinations(MODULES, 2)
            for reading, strict in _READINGS.items()
        }
        chain = {
            reading: share([edges["A1", "M1", reading], edges["M1", "M2", reading]], [modules["A1"], modules["M1"]])
            for reading in _READINGS
        }
        chain["joint"] = share([effects.chain()], [modules["A1"]])
        chain["joint_control"] = share([control.chain()], [modules["A1"]])
        return PatchEffects(
            total_effect=mean(effects.total()),
            modules={name: ModuleEffect(mean(modules[name]), mean(control.module(name))) for name in MODULES},
            edges=[
                ModuleEdge(sender, receiver, *(mean(edges[sender, receiver, reading]) for reading in _READINGS))
                for sender, receiver in combinations(MODULES, 2)
            ],
            chain_share=chain,
        )
