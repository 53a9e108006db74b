"""The DC-SAE's figures beside its controls'."""

from dataclasses import dataclass

import torch

from interp.analyzers.dc_sae.catalogue import Catalogue
from interp.analyzers.dc_sae.encodings import RenditionCodes
from interp.analyzers.dc_sae.runs import MAIN
from interp.analyzers.dc_sae.scores import FIGURES, CodeScorer, Figure, estimate
from interp.analyzers.dc_sae.settings import BRANCHES
from interp.stats import Estimate
from interp.store import Omittable


@dataclass(frozen=True, kw_only=True)
class CodeScores:
    """What some mean codes reveal. A figure that the labels do not allow is None."""

    dead: Omittable[float] = None
    work_probe: Estimate | None
    performer_probe: Estimate | None
    work_auc: Estimate | None
    performer_auc: Estimate | None


@dataclass(frozen=True, kw_only=True)
class PlainScores:
    """The scores of a dictionary with one branch."""

    fvu: Estimate | None
    all: CodeScores


@dataclass(frozen=True, kw_only=True)
class BranchScores:
    """The scores of a dictionary with two branches, and how far each leads the other at its own task."""

    fvu: Estimate | None
    identity: CodeScores
    variation: CodeScores
    performer_gap: Estimate | None
    work_gap: Estimate | None


@dataclass(frozen=True, kw_only=True)
class DCSAEMetrics(BranchScores):
    controls: dict[str, BranchScores | PlainScores]
    raw: CodeScores
    """Of the activations themselves."""
    chance: dict[str, float | None]
    counts: dict[str, int]
    sizes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class MetricsBesidePlain(DCSAEMetrics):
    """The same with paired comparisons, where the plain control was trained."""

    fvu_ratio: Estimate | None
    performer_auc_gain: Estimate | None


class DictionaryEvaluation:
    """Scores one dictionary's codes at a time, and keeps only the figures."""

    def __init__(self, catalogue: Catalogue, seed: int) -> None:
        self._scorer, self._held = CodeScorer(catalogue, seed), torch.tensor(catalogue.held_out)
        self._fvu: dict[str, Figure] = {}
        self._figures: dict[str, dict[str, dict[str, Figure]]] = {}
        self._dead: dict[str, dict[str, float]] = {}
        self._raw: dict[str, Figure] = {}

    def add(self, name: str, reading: RenditionCodes) -> None:
        branches = ("all",) if name == "plain" else BRANCHES
        means, densities = reading.codes.chunk(len(branches), 1), reading.density.chunk(len(branches))
        self._fvu[name] = self._scorer.ratio(reading.errors, reading.variance(self._held))
        self._figures[name] = dict(zip(branches, map(self._scorer.of_means, means), strict=True))
        self._dead[name] = {
            key: float((one == 0).double().mean()) for key, one in zip(branches, densities, strict=True)
        }
        self._raw = self._raw or self._scorer.of_means(reading.activations - reading.activations.mean(0))

    def metrics(self, counts: dict[str, int], sizes: dict[str, int]) -> DCSAEMetrics:
        models = {name: self._of_model(name) for name in self._figures}
        main, raw, chance = models.pop(MAIN), _estimates(self._raw), self._scorer.chance()
        metrics = DCSAEMetrics(**vars(main), controls=models, raw=raw, chance=chance, counts=counts, sizes=sizes)
        if "plain" not in models:
            return metrics
        ours, plain = self._figures[MAIN]["variation"], self._figures["plain"]["all"]
        return MetricsBesidePlain(
            **vars(metrics),
            fvu_ratio=estimate(self._fvu[MAIN] / self._fvu["plain"]),
            performer_auc_gain=estimate(ours["performer_auc"] - plain["performer_auc"]),
        )

    def _of_model(self, name: str) -> BranchScores | PlainScores:
        figures, fvu = self._figures[name], estimate(self._fvu[name], (0, torch.inf))
        branches = {branch: _estimates(own, self._dead[name][branch]) for branch, own in figures.items()}
        if name == "plain":
            return PlainScores(fvu=fvu, **branches)
        identity, variation = figures.values()
        return BranchScores(
            fvu=fvu,
            **branches,
            performer_gap=estimate(variation["performer_probe"] - identity["performer_probe"], (-1, 1)),
            work_gap=estimate(identity["work_auc"] - variation["work_auc"], (-1, 1)),
        )


def _estimates(figures: dict[str, Figure], dead: float | None = None) -> CodeScores:
    return CodeScores(dead=dead, **{name: estimate(figures[name], (0, 1)) for name in FIGURES})
