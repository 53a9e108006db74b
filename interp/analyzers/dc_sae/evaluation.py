"""The DC-SAE's figures beside its controls'."""

from typing import Any

import torch

from interp.analyzers.dc_sae.catalogue import Catalogue
from interp.analyzers.dc_sae.encodings import RenditionCodes
from interp.analyzers.dc_sae.runs import MAIN
from interp.analyzers.dc_sae.scores import FIGURES, CodeScorer, Figure, estimate
from interp.analyzers.dc_sae.settings import BRANCHES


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

    def metrics(self) -> dict[str, Any]:
        models = {name: self._of_model(name) for name in self._figures}
        metrics = {
            **models.pop(MAIN),
            "controls": models,
            "raw": _estimates(self._raw),
            "chance": self._scorer.chance(),
        }
        if "plain" in models:
            ours, plain = self._figures[MAIN]["variation"], self._figures["plain"]["all"]
            metrics["fvu_ratio"] = estimate(self._fvu[MAIN] / self._fvu["plain"])
            metrics["performer_auc_gain"] = estimate(ours["performer_auc"] - plain["performer_auc"])
        return metrics

    def _of_model(self, name: str) -> dict[str, Any]:
        figures = self._figures[name]
        found: dict[str, Any] = {"fvu": estimate(self._fvu[name], (0, torch.inf))}
        found |= {branch: {"dead": self._dead[name][branch], **_estimates(own)} for branch, own in figures.items()}
        if name != "plain":
            identity, variation = figures.values()
            found["performer_gap"] = estimate(variation["performer_probe"] - identity["performer_probe"], (-1, 1))
            found["work_gap"] = estimate(identity["work_auc"] - variation["work_auc"], (-1, 1))
        return found


def _estimates(figures: dict[str, Figure]) -> dict[str, Any]:
    return {name: estimate(figures[name], (0, 1)) for name in FIGURES}
