"""`interp fit contrast`: the mean difference between paired prompts, as a direction to add or to remove."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from interp.analyzers.base.artifact import known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import Names, checked, listed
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
from interp.analyzers.steering.contrast.pairs import ContrastPair, ContrastPairs
from interp.analyzers.steering.evaluation import SteerEvaluation, SteerScores, budget_cautions
from interp.analyzers.steering.fitted import module_paths
from interp.analyzers.steering.passages import require_language_model
from interp.analyzers.steering.steer import Steer, random_steers
from interp.engine import Model
from interp.errors import InterpError
from interp.progress import progress_bar

_WINDOW = 24
_RANDOM, _RANDOM_WITH_COST = 20, 3


@checked
@dataclass(frozen=True, kw_only=True)
class Contrast:
    """The direction from `negative` to `positive` prompts, by layer and by level, to steer with or to ablate."""

    layers: tuple[int, ...] | int | None = None
    """Those to choose among. By default the ones at 1/6 to 5/6 of the depth, in sixths."""
    strengths: tuple[PositiveFloat, ...] | PositiveFloat = (0.5, 1.0, 2.0, 4.0)
    """Multiples of the mean difference."""
    budget: NonNegativeFloat = 0.1
    """The largest rise in perplexity on neutral validation text."""
    factors: Names | None = None
    """Columns. Each level of them, or combination of levels, gets a direction of its own."""
    metric: Callable[..., torch.Tensor] | None = None
    """A function `(logits [prompt, vocab], answers) -> [prompt]` of the next token, instead of the answers' gap."""
    background: Any = None
    """Neutral text, for the cost. By default a page of ordinary English."""
    test_windows: Annotated[int, Field(ge=3)] = 12
    """Of 24 neutral tokens each; two thirds as many more validate."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "contrast"
    artifact_type: ClassVar[type] = FittedContrast

    def __post_init__(self) -> None:
        for setting in ("layers", "strengths"):
            if getattr(self, setting) == ():
                raise InterpError(f"`{setting}` is empty.")

    def fit(self, model: Model | None, data: Any) -> FittedContrast:
        model = require_language_model(require_model(model, "to fit a direction"))
        modules = module_paths(model, ["resid_post.*"])
        given = [model.n_layers * sixths // 6 for sixths in range(1, 6)] if self.layers is None else listed(self.layers)
        layers = sorted(set(map(model.layer, given)))
        pairs = ContrastPairs.read(
            model, Data.of(data), None if self.factors is None else listed(self.factors), self.seed
        )
        needs = {
            "validation": BackgroundUse("validation", self.test_windows * 2 // 3, 1),
            "test": BackgroundUse("test", self.test_windows, 2),
        }
        neutral = read_background(model, self.background, _WINDOW, needs)

        fit, test = (resumable_call(PairActivations.of, model, pairs.parts[part]) for part in ("train", "test"))
        levels = sorted({pair.level for pair in fit.pairs}) if pairs.factors else []
        parts = [fit, *map(fit.within, levels)]
        vectors = torch.stack([part.differences.mean(1) for part in parts])
        means = torch.stack([part.values.mean((1, 2)) for part in parts])
        candidates = {layer: Shift(f"resid_post.{layer}", vector=vectors[0, layer]) for layer in layers}
        trials = self._search(model, pairs.parts["validation"], neutral["validation"], candidates)
        within = [key for key, outcome in trials.items() if outcome.rise <= self.budget]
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
        cautions = budget_cautions(trials[layer, strength], tested.test["fitted"], self.budget)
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
            return trials[key].rise > self.budget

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
