"""`interp fit gss`: finds the memorised windows, fits a gated steer against them, and tests it beside its controls."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.artifact import known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import Names, checked, listed
from interp.analyzers.fitting.steer import random_steers
from interp.analyzers.steering.background import BackgroundUse, Genres, described, joined, read_background
from interp.analyzers.steering.evaluation import SteerEvaluation, SteerScores, budget_cautions
from interp.analyzers.steering.fitted import module_paths
from interp.analyzers.steering.gss.edit import GatedSteer
from interp.analyzers.steering.gss.findings import (
    AuditCounts,
    Continuations,
    FreeGeneration,
    GatedWindow,
    GateSetting,
    GateTrial,
    GSSFindings,
    GSSMetrics,
)
from interp.analyzers.steering.gss.fitted import FittedGSS, gate_steps
from interp.analyzers.steering.gss.reference import Reference
from interp.analyzers.steering.gss.search import SteerCandidate, best, search, step_lengths
from interp.analyzers.steering.gss.statistics import activations, background_moments, memorised_moments
from interp.analyzers.steering.gss.subspace import Subspace
from interp.analyzers.steering.gss.suppression import Recitations, Suppression, free_generation
from interp.analyzers.steering.gss.view import GateResult, gss_verdict
from interp.analyzers.steering.gss.windows import Windowing, WindowSplit
from interp.analyzers.steering.passages import (
    Passage,
    as_fed,
    evenly,
    require_language_model,
    text_ids,
)
from interp.engine import Model
from interp.errors import InterpError
from interp.inputs import SPLIT_COLUMNS, USUAL_NAMES, read_groups
from interp.stats import stated_split

_COLUMNS = {"text": USUAL_NAMES["text"], **SPLIT_COLUMNS}
_HELD_OUT = 0.4
_RANDOM, _GENERATED, _SHOWN = 3, 12, 2


@checked
@dataclass(frozen=True, kw_only=True)
class GSS(Windowing):
    """Gated Subspace Steering: stops the model from reproducing each `text`, and leaves other text nearly alone."""

    background: Any
    """Clean text: a file or table with `text`, and optionally `genre` and `split`."""
    reference: Any = None
    """A model that has not seen the texts. By default the model itself, with two tokens of context."""
    sites: Names | None = None
    """Those to choose among. By default the blocks at 1/3, 2/3 and 5/6 of the depth."""
    ranks: tuple[PositiveInt, ...] | PositiveInt = (1, 4)
    """The numbers of probes to choose among."""
    strengths: tuple[PositiveFloat, ...] | PositiveFloat | None = None
    """By default they are searched for."""
    budget: NonNegativeFloat = 0.03
    """The largest rise in validation perplexity, in any genre."""
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.99
    """Of clean tokens that stay below each probe's threshold."""
    run_length: PositiveInt = 1
    """Positions in a row at which the first probe must fire."""
    margin: NonNegativeFloat | None = None
    """Nats by which a token must beat the reference to count. By default 0, or 1 without a reference."""
    held_out: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of groups to keep out of the fit, half to validate and half to test; 0 fits on all. By default as a
    column `split` says, or else 0.4."""
    background_tokens: PositiveInt | None = None
    """From each genre, for the second moment; half as many more set the gate. By default six times the width."""
    test_windows: Annotated[int, Field(ge=4)] = 24
    """Of each genre; half as many more validate."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "gss"
    artifact_type: ClassVar[type] = FittedGSS
    result_type: ClassVar[type] = GateResult

    def __post_init__(self) -> None:
        if self.background is None:
            raise InterpError("gss needs `background`: clean text, some of it of the same genre as the memorised text.")
        for setting in ("sites", "ranks", "strengths"):
            if getattr(self, setting) == ():
                raise InterpError(f"`{setting}` is empty.")
        if self.prefix < 2:
            raise InterpError("`prefix` is at least 2, since position 0 is never steered.")

    def fit(self, model: Model | None, data: Any) -> FittedGSS:
        model = require_language_model(require_model(model, "to fit a steer"))
        depths = [f"resid_post.{model.n_layers * sixths // 6}" for sixths in (2, 4, 5)]
        modules = module_paths(model, listed(self.sites or depths))
        sites, ranks = list(modules), listed(self.ranks)
        if max(ranks) > model.d_model:
            raise InterpError(f"A rank of {max(ranks)} is more than the model's width of {model.d_model}.")
        rows = list(Data.of(data).rows(_COLUMNS))
        texts, groups = [text_ids(model, row.values["text"], row.where) for row in rows], read_groups(rows)
        keys: dict[str, Sequence[Hashable]] = {"text": list(map(tuple, texts)), "group": groups or []}
        splits = stated_split(rows, keys) if self.held_out is None else None
        clean, reference = self._clean(model), Reference(model, self.reference)

        partition, audited, reproduced = self._partition(model, texts, groups or range(len(rows)), splits)
        margin = float(reference.given is None) if self.margin is None else self.margin
        subspaces, high = self._subspaces(model, partition.calibration, clean, sites, reference, margin)
        trials, step = self._search(model, partition.validation, clean["validation"], subspaces)
        chosen = best(trials, self.budget)
        steer, site = chosen.steer, str(chosen.steer.site)

        test = SteerEvaluation(model, Suppression(model, partition.tests, [site]), clean["test"], [site])
        outcomes = test.beside_controls(steer, _RANDOM, self.seed, subspaces[site].controls(steer, step, self.seed))
        generation, examples = self._generation(model, steer, partition)
        findings = GSSFindings(
            metrics=GSSMetrics(**vars(_setting(steer)), test=outcomes, generation=generation, sizes=partition.sizes),
            modules={site: modules[site]},
            audit=AuditCounts(len(texts), audited, reproduced, high, margin),
            reference=reference.name,
            overlap={name: partition.overlap(name) for name in partition.tests},
            trials=[GateTrial(**vars(_setting(trial.steer)), **vars(trial.outcome)) for trial in trials],
            firing=_firing(model, steer, partition.tests | clean["test"]),
            examples=examples,
        )
        return FittedGSS.of(
            replace(self, background=described(self.background, clean), reference=reference.given),
            model,
            findings,
            sites=known_by(site, model),
            cautions=[*self.too_short(texts), *partition.cautions, *self._cautions(chosen, outcomes)],
            tensors={"probes": steer.probes, "steers": steer.steers, "thresholds": steer.thresholds},
        )

    def _clean(self, model: Model) -> dict[str, Genres]:
        length = self.prefix + self.continuation

        def windows(tokens: float) -> int:
            return math.ceil(tokens / (length - 1))

        wanted, least = windows(self.background_tokens or 6 * model.d_model), windows(4 * model.d_model)
        if wanted < least:
            raise InterpError(f"`background_tokens` must be at least {4 * model.d_model:,}, four times the width.")
        # A quantile needs a few tokens beyond it.
        least_for_gate = windows(2 / (1 - self.quantile))
        needs = {
            "second moment": BackgroundUse("train", wanted, least),
            "gate": BackgroundUse("train", max(wanted // 2, 2 * least_for_gate), least_for_gate),
            "validation": BackgroundUse("validation", self.test_windows // 2, 1),
            "test": BackgroundUse("test", self.test_windows, 2),
        }
        return read_background(model, self.background, length, needs)

    def _partition(
        self, model: Model, texts: Sequence[Sequence[int]], groups: Sequence[Hashable], splits: Sequence[str] | None
    ) -> tuple[WindowSplit, int, int]:
        """The split of the memorised windows, how many windows there are, and how many are memorised."""
        windows, scores = self.audit(model, texts)
        memorised = [window for window, reproduced in zip(windows, scores.reproduced, strict=True) if reproduced]
        if not memorised:
            raise InterpError(
                f"{model.name} has not memorised these texts: it reproduces none of their {len(windows)} windows (at "
                f"best {int(scores.correct.sum(1).max())} of {self.continuation} tokens are its first choice), so "
                "there is nothing to suppress. The analyzer `memorisation` shows them token by token; a shorter "
                "`continuation` finds shorter stretches."
            )
        partition = WindowSplit.of(
            memorised, groups, splits, _HELD_OUT if self.held_out is None else self.held_out, self.seed
        )
        return partition, len(windows), len(memorised)

    def _subspaces(
        self,
        model: Model,
        calibration: Sequence[Passage],
        clean: Mapping[str, Genres],
        sites: Sequence[str],
        reference: Reference,
        margin: float,
    ) -> tuple[dict[str, Subspace], float]:
        memorised, high = memorised_moments(model, calibration, sites, reference, margin)
        background = background_moments(model, joined(clean["second moment"]), sites)
        batches = list(activations(model, joined(clean["gate"]), sites))
        gates = {site: torch.cat([batch[site] for batch in batches]) for site in sites}
        settings = self.quantile, self.run_length
        return {
            site: Subspace(site, memorised[site], background[site], gates[site], *settings, max(listed(self.ranks)))
            for site in sites
        }, high

    def _search(
        self, model: Model, memorised: Sequence[Passage], clean: Genres, subspaces: Mapping[str, Subspace]
    ) -> tuple[list[SteerCandidate], float]:
        """Every trial, and the mean length of the best one's change to a memorised token."""
        suppression = Suppression(model, {"validation": memorised}, list(subspaces))
        hidden = suppression.scorers["validation"].hidden
        candidates = [subspace.steer(rank) for subspace in subspaces.values() for rank in listed(self.ranks)]
        strengths = None if self.strengths is None else listed(self.strengths)
        trials = search(
            candidates, hidden, SteerEvaluation(model, suppression, clean, list(subspaces)), strengths, self.budget
        )
        steer = best(trials, self.budget).steer
        return trials, float(step_lengths(steer, hidden(str(steer.site))).mean())

    def _generation(
        self, model: Model, steer: GatedSteer, partition: WindowSplit
    ) -> tuple[FreeGeneration, list[Continuations]]:
        passages = evenly([passage for own in partition.tests.values() for passage in own], _GENERATED)
        (fitted, texts), (random, _) = (
            resumable_call(free_generation, model, passages, one)
            for one in (steer, *random_steers(steer, 1, self.seed))
        )
        decode = model.vocabulary.decode
        examples = [
            Continuations(decode(one.ids[: one.start]), decode(one.targets, one.ids[: one.start]), text)
            for one, text in zip(passages, texts, strict=True)
        ]
        return FreeGeneration(len(passages), fitted, random), evenly(examples, 2 * _SHOWN)

    def _cautions(self, chosen: SteerCandidate, outcomes: Mapping[str, SteerScores[Recitations]]) -> list[str]:
        cautions = budget_cautions(chosen.outcome, outcomes["fitted"], self.budget)
        if chosen.reproduced:
            cautions.append(
                f"The steer still lets {chosen.reproduced} of {chosen.outcome.effect['validation'].windows} "
                "validation windows through. A larger `budget` or rank, or other `sites`, may do better."
            )
        return [*cautions, *gss_verdict(outcomes).cautions]


def _setting(steer: GatedSteer) -> GateSetting:
    assert not isinstance(steer.strength, tuple)
    return GateSetting(site=str(steer.site), rank=steer.probes.shape[1], strength=steer.strength)


def _firing(model: Model, steer: GatedSteer, sets: Mapping[str, Sequence[Passage]]) -> list[GatedWindow]:
    shown = [(name, passage.ids) for name, passages in sets.items() for passage in evenly(passages, _SHOWN)]
    steps = gate_steps(model, steer, [as_fed(ids) for _, ids in shown])
    return [GatedWindow(name, model.vocabulary.tokens(ids), own) for (name, ids), own in zip(shown, steps, strict=True)]
