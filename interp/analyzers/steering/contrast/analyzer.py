"""`interp fit contrast`: the mean difference between two kinds of prompt or reply, as a direction to steer with."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from interp.analyzers.base.artifact import known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked, listed
from interp.analyzers.fitting.steer import Steer, random_steers
from interp.analyzers.steering.background import BackgroundUse, Genres, described, read_background
from interp.analyzers.steering.contrast.behaviour import Behaviour, GapShift
from interp.analyzers.steering.contrast.directions import (
    PairActivations,
    bag_of_words,
    by_layer,
    cosines,
    organisation,
    sign_flipped,
)
from interp.analyzers.steering.contrast.findings import (
    ContrastFindings,
    ContrastMetrics,
    ContrastTest,
    ContrastTrial,
    LevelRelations,
    StrengthShift,
)
from interp.analyzers.steering.contrast.fitted import FittedContrast, Flatten, Shift
from interp.analyzers.steering.contrast.from_replies import ReplyStudy
from interp.analyzers.steering.contrast.judges import find_judge
from interp.analyzers.steering.contrast.pairs import ContrastPair, ContrastPairs
from interp.analyzers.steering.contrast.replies import Form, form_of
from interp.analyzers.steering.contrast.reply_view import ReplyFindings
from interp.analyzers.steering.contrast.settings import ContrastSettings
from interp.analyzers.steering.evaluation import SteerEvaluation, SteerScores, budget_cautions
from interp.analyzers.steering.fitted import module_paths
from interp.analyzers.steering.passages import require_language_model
from interp.engine import Model, OneDNNMatmul
from interp.errors import InterpError
from interp.progress import progress_bar

_WINDOW = 24
_RANDOM, _RANDOM_WITH_COST = 20, 3


@checked
@dataclass(frozen=True, kw_only=True)
class Contrast(ContrastSettings):
    """A steering vector from contrasting prompts or replies, to add, cap or ablate."""

    name: ClassVar[str] = "contrast"
    artifact_type: ClassVar[type] = FittedContrast

    def __post_init__(self) -> None:
        for setting in ("layers", "strengths"):
            if getattr(self, setting) == ():
                raise InterpError(f"`{setting}` is empty.")
        if self.judge_model is not None and self.judge is None:
            raise InterpError("`judge_model` needs a question as `judge`, such as 'Is the reply cheerful?'.")
        if self.negative_prompt and not self.positive_prompt:
            raise InterpError("`negative_prompt` needs a `positive_prompt`, which invites the trait.")

    def fit(self, model: Model | None, data: Any) -> FittedContrast:
        model = require_language_model(require_model(model, "to fit a direction"))
        modules = module_paths(model, ["resid_post.*"])
        given = [model.n_layers * sixths // 6 for sixths in range(1, 6)] if self.layers is None else listed(self.layers)
        layers = sorted(set(map(model.layer, given)))
        needs = {
            "validation": BackgroundUse("validation", self.test_windows * 2 // 3, 1),
            "test": BackgroundUse("test", self.test_windows, 2),
        }
        form = form_of(data := Data.of(data), bool(self.positive_prompt or self.negative_prompt))
        own = replace(
            self,
            budget=(0.1 if self.judge is None else 2.0) if self.budget is None else self.budget,
            pool=self.pool or ("last" if form in ("pairs", "choices") else "reply"),
            chat=form in ("choices", "questions") and model.vocabulary.chat_template.exists
            if self.chat is None
            else self.chat,
        )
        neutral = read_background(model, self.background, _WINDOW, needs) if self.judge is None else {}
        if form == "pairs" and own.pool == "last" and not (own.chat or own.positive_prompt) and own.judge is None:
            return own._from_prompts(model, data, layers, modules, neutral)
        return own._from_replies(model, data, form, layers, modules, neutral)

    def _from_replies(
        self,
        model: Model,
        data: Data,
        form: Form,
        layers: list[int],
        modules: dict[str, str],
        neutral: dict[str, Genres],
    ) -> FittedContrast:
        if self.factors is not None or self.metric is not None:
            raise InterpError("`factors` and `metric` are for pairs of prompts, with pool='last' and no judge.")
        if self.negative_prompt and form != "questions":
            raise InterpError("These rows have their replies or labels, so none is sampled under `negative_prompt`.")
        judge = None if self.judge is None else find_judge(model, self.judge, self.judge_model)
        with OneDNNMatmul(model.device):
            fit = ReplyStudy(self, model, judge, neutral).fit(data, form, layers)
        return FittedContrast.of(
            replace(self, background=described(self.background, neutral)),
            model,
            ReplyFindings(modules=modules, metrics=fit.metrics, samples=fit.samples or None),
            sites=known_by(f"resid_post.{fit.metrics.layer}", model),
            cautions=[*fit.cautions, *fit.metrics.verdict.cautions],
            tensors={"vectors": fit.vectors[None], "means": fit.means[None]},
        )

    def _from_prompts(
        self, model: Model, data: Data, layers: list[int], modules: dict[str, str], neutral: dict[str, Genres]
    ) -> FittedContrast:
        pairs = ContrastPairs.read(model, data, None if self.factors is None else listed(self.factors), self.seed)
        fit, test = (resumable_call(PairActivations.of, model, pairs.parts[part]) for part in ("train", "test"))
        levels = sorted({pair.level for pair in fit.pairs}) if pairs.factors else []
        parts = [fit, *map(fit.within, levels)]
        vectors = torch.stack([part.differences.mean(1) for part in parts])
        means = torch.stack([part.values.mean((1, 2)) for part in parts])
        candidates = {layer: Shift(f"resid_post.{layer}", vector=vectors[0, layer]) for layer in layers}
        trials = self._search(model, pairs.parts["validation"], neutral["validation"], candidates)
        within = [key for key, outcome in trials.items() if outcome.rise <= (self.budget or 0)]
        gentlest = min(trials, key=lambda key: trials[key].rise)
        layer, strength = max(within or [gentlest], key=lambda key: trials[key].effect.shift.value)

        steer = candidates[layer].at_strength(strength)
        behaviour = Behaviour(model, test.pairs, [str(steer.site)], self.metric)
        flatten = Flatten(steer.site, vector=steer.vector, mean=means[0, layer])
        tested = self._tested(model, behaviour, neutral["test"], steer, flatten, fit.differences[layer])
        between = self._between(behaviour, steer, vectors[1:, layer], fit.pairs, pairs.factors) if levels[1:] else None
        metrics = ContrastMetrics(
            **vars(tested),
            layer=layer,
            strength=strength,
            by_layer=by_layer(fit, test, self.seed),
            bag_of_words=bag_of_words(fit.pairs, test.pairs, self.seed),
            between_levels=between,
            sizes={part: len(own) for part, own in pairs.parts.items()},
            left_out=pairs.left_out,
        )
        findings = ContrastFindings(
            metrics=metrics,
            modules=modules,
            levels=levels,
            answers_given=test.pairs[0].answers is not None,
            trials=[ContrastTrial(trials[key].effect, trials[key].cost, *key) for key in sorted(trials)],
        )
        cautions = budget_cautions(trials[layer, strength], tested.test["fitted"], self.budget or 0)
        return FittedContrast.of(
            replace(self, background=described(self.background, neutral)),
            model,
            findings,
            sites=known_by(str(steer.site), model),
            cautions=[*pairs.cautions, *cautions, *tested.verdict.cautions],
            tensors={"vectors": vectors, "means": means},
        )

    def _search(
        self, model: Model, pairs: Sequence[ContrastPair], neutral: Genres, candidates: Mapping[int, Shift]
    ) -> dict[tuple[int, float], SteerScores[GapShift]]:
        """At each layer, a bisection for the largest strength within the budget."""
        sites = [str(candidate.site) for candidate in candidates.values()]
        validation = SteerEvaluation(model, Behaviour(model, pairs, sites, self.metric), neutral, sites)
        trials: dict[tuple[int, float], SteerScores[GapShift]] = {}

        def too_costly(key: tuple[int, float]) -> bool:
            (trials[key],) = validation.outcomes([candidates[key[0]].at_strength(key[1])])
            return trials[key].rise > (self.budget or 0)

        with progress_bar(len(candidates), "search", "layer") as bar:
            for layer in candidates:
                bisect_left([(layer, strength) for strength in sorted(listed(self.strengths))], True, key=too_costly)
                bar.update()
        return trials

    def _tested(
        self,
        model: Model,
        behaviour: Behaviour,
        neutral: Genres,
        steer: Shift,
        flatten: Flatten,
        differences: torch.Tensor,
    ) -> ContrastTest:
        evaluation = SteerEvaluation(model, behaviour, neutral, [str(steer.site)])
        controls: dict[str, Steer] = {"opposite": replace(steer, vector=-steer.vector), "ablation": flatten}
        strengths = sorted({sign * strength for sign in (-1, 1) for strength in listed(self.strengths)})
        flipped = [replace(steer, vector=vector) for vector in sign_flipped(differences, _RANDOM, self.seed)]
        unablated, ablated, *randomly = behaviour.prompt_effects(
            [None, flatten, *random_steers(flatten, _RANDOM, self.seed)]
        )
        curve = behaviour([steer.at_strength(strength) for strength in strengths])
        return ContrastTest(
            prompt_effect=unablated,
            test=evaluation.beside_controls(steer, _RANDOM_WITH_COST, self.seed, controls),
            random_shifts=[one.shift.value for one in behaviour(random_steers(steer, _RANDOM, self.seed))],
            flipped_shifts=[one.shift.value for one in behaviour(flipped)],
            curve=[StrengthShift(one.shift, strength) for strength, one in zip(strengths, curve, strict=True)],
            ablated_effect=ablated,
            randomly_ablated_effects=[effect.value for effect in randomly],
        )

    def _between(
        self,
        behaviour: Behaviour,
        steer: Shift,
        vectors: torch.Tensor,
        fitted: Sequence[ContrastPair],
        factors: Sequence[str],
    ) -> LevelRelations:
        levels = dict(sorted({pair.level: pair.levels for pair in fitted}.items()))
        members = [np.array([pair.level == level for pair in behaviour.pairs]) for level in levels]
        shifts = behaviour.shifts([replace(steer, vector=vector) for vector in vectors])
        similarity = cosines(vectors)
        return LevelRelations(
            transfer=[[shift[own].mean() if own.any() else None for own in members] for shift in shifts],
            test_pairs=[own.sum() for own in members],
            cosines=similarity.numpy(),
            organisation={
                factor: organisation(similarity, [own[index] for own in levels.values()], self.seed)
                for index, factor in enumerate(factors)
            },
        )
