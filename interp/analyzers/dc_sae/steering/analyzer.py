"""Continues held-out renditions under each steer, and has the judge score the new text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.artifact import known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.dc_sae.catalogue import LABELS, is_perturbed, rendition_of
from interp.analyzers.dc_sae.directions import STRENGTH, TOP, Directions
from interp.analyzers.dc_sae.findings import EvaluatedRendition
from interp.analyzers.dc_sae.fitted import FittedDCSAE
from interp.analyzers.dc_sae.steering.judge import Judge, JudgedText
from interp.analyzers.dc_sae.steering.view import (
    ARMS,
    ArmLead,
    ArmScores,
    PerformerFindings,
    PerformerMetrics,
    steering_report,
)
from interp.analyzers.fitting.adjustable import Adjustable, Levels, added
from interp.analyzers.fitting.export import EXPORT_NAMES, GGUF_NAME, export_offset, module_of
from interp.analyzers.fitting.steer import Offset
from interp.engine import Add, Model, OneDNNMatmul
from interp.errors import InterpError
from interp.inputs import USUAL_NAMES
from interp.progress import progress_bar
from interp.report import Block
from interp.stats import Estimate, class_codes, estimate_ratio


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedDCSAESteering(Adjustable[PerformerFindings]):
    """`with model.edit(artifact):` adds the variation features' direction at every token."""

    strength: Levels | None = None
    """By default the one that was scored."""

    texts: ClassVar[tuple[str, ...]] = ("samples",)
    export_names: ClassVar[tuple[str, ...]] = (*EXPORT_NAMES, GGUF_NAME)

    def edits(self, model: Model) -> list[Add]:
        self.check(model)
        return [added(self.found.site, self.tensors["vector"], self._strength)]

    def exports(self) -> dict[str, bytes]:
        steer = Offset(self.found.site, strength=self._strength, vector=self.tensors["vector"])
        return export_offset(steer, self.found.module, self.model)

    @property
    def _strength(self) -> Levels:
        return self.settings["strength"] if self.strength is None else self.strength

    def findings(self) -> list[Block]:
        return steering_report(self)


@checked
@dataclass(frozen=True, kw_only=True)
class DCSAESteering:
    """Steers text toward a performer along a DC-SAE's variation features, and scores that beside controls."""

    sae: Any
    """A fitted DC-SAE, or its folder. The data are those that it was fitted on."""
    toward: str | int
    """The performer to move toward."""
    away_from: str | int | None = None
    """The performer to move from; by default all the others."""
    top: PositiveInt = TOP
    """How many features to steer along."""
    strength: PositiveFloat = STRENGTH
    """The steer's length, as a share of the activations' mean distance from their mean."""
    passages: Annotated[int, Field(ge=2)] = 64
    """How many held-out ones to continue."""
    prompt_tokens: PositiveInt = 16
    """Of each passage, which the model continues."""
    max_new_tokens: PositiveInt = 24
    temperature: NonNegativeFloat = 0.7
    seed: NonNegativeInt = 0
    check_model: bool = True

    name: ClassVar[str] = "dc-sae-steering"
    artifact_type: ClassVar[type] = FittedDCSAESteering

    def fit(self, model: Model | None, data: Data) -> FittedDCSAESteering:
        model, sae = require_model(model, "to generate text"), FittedDCSAE.given(self.sae, "sae", self.check_model)
        if model.modality != "text" or not model.causal:
            raise InterpError(
                f"Steering is scored on generated text, and {model.name} is not a causal language model. For the edit "
                "alone, use `artifact.steer(performer)`."
            )
        sae.check(model)
        directions = Directions(sae.tensors, sae.found, self.toward, self.away_from, self.top)
        toward, random = str(directions.toward), np.random.default_rng(self.seed)
        training, held_out = _passages(Data.of(data), sae.found.renditions)
        chosen = self._chosen(held_out, directions, random)
        if toward not in (judge := Judge(training, [*training, *held_out])).performers:
            raise InterpError(f"These data have no training rendition by {toward!r}. Give those that it was fitted on.")

        vectors = {
            "unsteered": None,
            "features": directions.of_features(),
            "random": torch.stack([directions.of_random_features(random) for _ in chosen]),
            "mean_difference": directions.of_means(),
        }
        vocabulary = model.vocabulary
        prompts = [vocabulary.decode(vocabulary.encode(one.text)[: self.prompt_tokens]) for one in chosen]
        texts, scores = self._scored(model, sae, prompts, vectors, judge, toward, [one.work for one in chosen])
        real = [one.text for one in held_out if one.performer == toward]
        own = judge.performer(real, toward).mean() if real else None
        findings = PerformerFindings(
            metrics=self._metrics(scores, [one.work for one in chosen], own),
            site=sae.found.site,
            module=module_of(model, sae.found.site),
            toward=toward,
            features=directions.features,
            samples=[
                {"work": one.work, "performer": one.performer, "prompt": prompts[i]} | {a: texts[a][i] for a in ARMS}
                for i, one in enumerate(chosen)
            ],
        )
        return FittedDCSAESteering.of(
            replace(self, sae=sae),
            model,
            findings,
            sites=known_by(sae.found.site, model),
            tensors={"vector": directions.of_features().view(*sae.found.shape)},
            cautions=findings.metrics.verdict.cautions,
        )

    def _chosen(
        self, held_out: list[JudgedText], directions: Directions, random: np.random.Generator
    ) -> list[JudgedText]:
        others = [one for one in held_out if one.performer != directions.toward]
        others = [one for one in others if directions.away_from in (None, one.performer)]
        if len(others) < 2:
            raise InterpError(
                f"{len(others)} of these rows are of renditions that the DC-SAE held out, by a performer to move "
                "from. Give the data that it was fitted on."
            )
        return [others[index] for index in random.permutation(len(others))[: self.passages]]

    def _scored(
        self,
        model: Model,
        sae: FittedDCSAE,
        prompts: list[str],
        vectors: Mapping[str, torch.Tensor | None],
        judge: Judge,
        toward: str,
        works: list[str],
    ) -> tuple[dict[str, list[str]], dict[str, dict[str, Any]]]:
        """Every arm has the same random draws, so they differ only through the steer."""
        sampling: dict[str, Any] = {key: getattr(self, key) for key in ("max_new_tokens", "temperature", "seed")}

        def generated(vector: torch.Tensor | None) -> tuple[list[str], list[list[int]]]:
            shaped = [] if vector is None else [vector.unflatten(-1, sae.found.shape)]
            with model.edit([Add(sae.found.site, one, self.strength) for one in shaped]), OneDNNMatmul(model.device):
                out = model.generate(prompts, **sampling)
            return out.text, out.token_ids

        texts: dict[str, list[str]] = {}
        scores = {}
        with progress_bar(len(vectors), "generate", "steer") as bar:
            for arm, vector in vectors.items():
                texts[arm], token_ids = resumable_call(generated, vector)
                scores[arm] = {
                    "performer": judge.performer(texts[arm], toward),
                    "work": judge.work(texts[arm], works),
                    "distinct": np.array([len(set(ids)) / max(len(ids), 1) for ids in token_ids]),
                }
                bar.update()
        return texts, scores

    def _metrics(
        self, scores: Mapping[str, Mapping[str, Any]], works: list[str], real: float | None
    ) -> PerformerMetrics:
        groups = class_codes(works)

        def mean(values: Any) -> Estimate:
            return estimate_ratio([np.bincount(groups, values)], [np.bincount(groups)], self.seed)

        def lead(other: Mapping[str, Any]) -> ArmLead:
            performer, work = (scores["features"][key] - other[key] for key in ("performer", "work"))
            return ArmLead(mean(performer), mean(work), mean((np.sign(performer) + 1) / 2))

        arms = {arm: ArmScores(**{key: mean(values) for key, values in own.items()}) for arm, own in scores.items()}
        return PerformerMetrics(arms, {arm: lead(own) for arm, own in scores.items() if arm != "features"}, real)


def _passages(data: Data, renditions: Sequence[EvaluatedRendition]) -> tuple[list[JudgedText], list[JudgedText]]:
    """The rows of the evaluated renditions: those that the DC-SAE was trained on, and those held out."""
    known = {(one.work, one.rendition): one for one in renditions}
    sides: tuple[list[JudgedText], list[JudgedText]] = [], []
    for row in data.rows({"text": USUAL_NAMES["text"], **LABELS}):
        if not isinstance(row.values["text"], str):
            raise InterpError(f"{row.where}: the judge reads plain text, not token ids or chats.")
        if (one := known.get(rendition_of(row))) is not None and not is_perturbed(row):
            sides[one.held_out].append(JudgedText(row.values["text"], one.work, one.rendition, one.performer))
    return sides
