"""The synthetic study of Lee and Kim on one trained model: probes against patching, the chain, and scrubbing."""

from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt

from interp.analyzers.base.settings import checked
from interp.analyzers.recall.collisions import FactTable
from interp.analyzers.recall.effects import LEAST_POINTS, Effects, Points
from interp.analyzers.recall.probes import probe
from interp.analyzers.recall.resampling import scrubbing_test
from interp.analyzers.recall.study_view import CollisionResult
from interp.analyzers.recall.two_blocks import MODULES, TwoBlocks
from interp.engine import Model, OneDNNMatmul, load
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Estimate, estimate_mean, estimate_ratio

_READINGS = {"strict": True, "recomputed": False}
_INPUTS_AT_ONCE = 512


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
        with OneDNNMatmul():
            findings = self._patches(model, table) | self._probes(model, table)
            findings["scrubbing"] = scrubbing_test(model, table, self.scrubbed, self.seed)
        cautions = []
        if (accuracy := findings["accuracy"]) < 0.5:
            cautions.append(f"The model knows only {accuracy:.0%} of this table. Was it trained, and on this one?")
        return CollisionResult.of(self, model, [], cautions=cautions, table=table, **findings)

    def _probes(self, model: Model, table: FactTable) -> dict[str, Any]:
        facts, sites = torch.arange(len(table)), [f"after.{name}" for name in MODULES]
        inputs = table.inputs(facts, torch.Generator().manual_seed(self.seed)).to(model.device)
        chunks = []
        for chunk in inputs.split(_INPUTS_AT_ONCE):
            acts = model.capture(chunk, [*sites, "readout"])
            chunks.append([*(acts[site][:, -1].clone() for site in sites), acts["readout"]])
        *residuals, logits = map(torch.cat, zip(*chunks, strict=True))
        probed = {}
        with progress_bar(len(MODULES), "probes", "probe") as bar:
            for name, residual in zip(MODULES, residuals, strict=True):
                probed[name] = probe(residual.float().cpu().numpy(), table.answer(facts).numpy(), self.seed)
                bar.update()
        return {
            "accuracy": float((logits.argmax(-1).cpu() == table.answer(facts)).double().mean()),
            "probes": {
                name: {
                    "balanced": found.balanced(found.correct, self.seed),
                    "shuffled": found.balanced(found.shuffled, self.seed),
                    "plain": estimate_mean(found.correct, seed=self.seed),
                }
                for name, found in probed.items()
            },
            "probe_gaps": [
                probed[mlp].balanced(probed[mlp].correct - probed[attention].correct, self.seed)
                for attention, mlp in zip(MODULES[::2], MODULES[1::2], strict=True)
            ],
        }

    def _patches(self, model: Model, table: FactTable) -> dict[str, Any]:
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
        return {
            "total_effect": mean(effects.total()),
            "modules": {
                name: {"effect": mean(modules[name]), "control": mean(control.module(name))} for name in MODULES
            },
            "edges": [
                {"sender": sender, "receiver": receiver}
                | {reading: mean(edges[sender, receiver, reading]) for reading in _READINGS}
                for sender, receiver in combinations(MODULES, 2)
            ],
            "chain_share": chain,
        }
