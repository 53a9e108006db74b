"""The fit of a direction from whole replies, and its test beside random directions and prompting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.data import Data
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import listed
from interp.analyzers.steering.background import Genres, joined
from interp.analyzers.steering.contrast.fitted import Shift
from interp.analyzers.steering.contrast.judges import Judge, Question
from interp.analyzers.steering.contrast.replies import (
    Exchange,
    Form,
    ReplySets,
    sampled_exchanges,
    with_examples,
    with_instruction,
)
from interp.analyzers.steering.contrast.reply_view import Arm, ArmKind, ReplyMetrics
from interp.analyzers.steering.contrast.settings import ContrastSettings
from interp.analyzers.steering.contrast.trials import JudgedTrials, Observed, PreferenceTrials, Trials
from interp.analyzers.steering.passages import evenly
from interp.engine import Model
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Estimate, Floats, estimate_mean

_AT_EVERY_STRENGTH = 2
"""Of the random directions. The others are tried at the chosen strength alone."""
_MORE_REPETITION = 0.15
_EXAMPLES = 3


@dataclass(frozen=True)
class ReplyFit:
    vectors: Float[Tensor, "layer d"]
    means: Float[Tensor, "layer d"]
    """Half way between the two sides."""
    metrics: ReplyMetrics
    samples: list[dict[str, str]]
    cautions: list[str]


@dataclass(frozen=True)
class ReplyStudy:
    settings: ContrastSettings
    model: Model
    judge: Judge | None
    neutral: dict[str, Genres]

    def fit(self, data: Data, form: Form, layers: Sequence[int]) -> ReplyFit:
        settings = self.settings
        sets = ReplySets.read(self.model, data, form, bool(settings.chat), settings.seed)
        training = self._exchanges(sets, "train", None)
        high, low = (
            resumable_call(self._mean_state, [one.read() for one in training if one.positive is side])
            for side in (True, False)
        )
        steers = {layer: Shift(f"resid_post.{layer}", vector=(high - low)[layer]) for layer in layers}
        if not any(steer.vector.any() for steer in steers.values()):
            raise InterpError("The two sides have the same activations, so there is no direction.")
        searched = self._search(self._trials(sets, "validation", list(steers.values())), steers)
        gentlest = min((arm for arm in searched if arm.kind == "fitted"), key=lambda arm: arm.kl or 0)
        fluent = [arm for arm in searched if arm.kind == "fitted" and arm.fluent and arm.behaviour]
        best = max(fluent or [gentlest], key=lambda arm: arm.behaviour.value if arm.behaviour else 0)
        steer = steers[best.layer or 0].at_strength(best.strength or 0)
        arms, leads, samples = self._test(sets, steer, training)
        metrics = ReplyMetrics(
            layer=best.layer or 0,
            strength=best.strength or 0,
            form=form,
            judged=self.judge is not None,
            arms=arms,
            over_random=leads[0],
            over_prompting=leads[1],
            validation=searched,
            sizes={part: len({one.group for one in own}) for part, own in sets.questions.items()},
            replies=[sum(one.positive is side for one in training) for side in (True, False)],
        )
        unfit = (
            "No steer that was tried kept the validation text fluent. This is the gentlest: give smaller `strengths`."
        )
        return ReplyFit(high - low, (high + low) / 2, metrics, samples, [unfit] * (not fluent))

    @property
    def _sampling(self) -> dict[str, Any]:
        return {key: getattr(self.settings, key) for key in ("max_new_tokens", "temperature", "seed")}

    def _exchanges(self, sets: ReplySets, part: str, most: int | None) -> list[Exchange]:
        questions, settings = _distinct(sets.questions[part], most), self.settings
        if given := sets.exchanges[part]:
            groups = {one.group for one in questions}
            kept = [one for one in given if one.question.group in groups]
            return kept if most and len({one.positive for one in kept}) == 2 else given
        instructions = settings.positive_prompt, settings.negative_prompt
        return sampled_exchanges(self.model, questions * settings.samples, instructions, self.judge, self._sampling)

    def _mean_state(self, texts: list[Any]) -> Float[Tensor, "layer d"]:
        where: dict[str, Any] = {"at": ["reply"], "pool": "mean"} if self.settings.pool == "reply" else {"at": -1}
        return self.model.capture(texts, "resid_post.*", to="cpu", **where).stack("resid_post").float().mean(1)

    def _trials(self, sets: ReplySets, part: str, steers: list[Shift]) -> Trials:
        sites, most = (
            [str(steer.site) for steer in steers],
            self.settings.test_questions // (1 if part == "test" else 2),
        )
        if self.judge is None:
            return PreferenceTrials(self.model, self._exchanges(sets, part, most), sites, joined(self.neutral[part]))
        questions = _distinct(sets.questions[part], most)
        repeats = min(most // len(questions), self.settings.samples) if self.settings.temperature else 1
        return JudgedTrials(self.model, questions * repeats, sites, self.judge, self._sampling)

    def _search(self, trials: Trials, steers: dict[int, Shift]) -> list[Arm]:
        """At each layer, ever larger strengths until the text suffers."""
        arms = [self._arm("unsteered", trials.unsteered, trials)]
        with progress_bar(len(steers), "search", "layer") as bar:
            for layer, steer in steers.items():
                for strength in sorted(listed(self.settings.strengths)):
                    arms.append(
                        self._arm("fitted", trials.steered(steer.at_strength(strength)), trials, strength, layer)
                    )
                    if not arms[-1].fluent:
                        break
                bar.update()
        return arms

    def _test(
        self, sets: ReplySets, steer: Shift, training: list[Exchange]
    ) -> tuple[list[Arm], list[Estimate | None], list[dict[str, str]]]:
        settings, trials = self.settings, self._trials(sets, "test", [steer])
        drawn = torch.randn(settings.controls, steer.width, generator=torch.Generator().manual_seed(settings.seed))
        randoms = [replace(steer, vector=one * (steer.vector.norm() / one.norm())) for one in drawn]
        arms, strengths = [self._arm("unsteered", trials.unsteered, trials)], sorted(listed(settings.strengths))
        with progress_bar(len(strengths) + 1, "test", "strength") as bar:
            for strength in strengths:
                own = trials.steered(steer.at_strength(strength))
                tried = randoms if strength == steer.strength else randoms[:_AT_EVERY_STRENGTH]
                others = [trials.steered(trials.at_equal_kl(one.at_strength(strength), own.kl or 0)) for one in tried]
                arms.append(self._arm("fitted", own, trials, strength))
                arms += [self._arm("random", one, trials, strength) for one in others]
                if strength == steer.strength:
                    chosen, random = own, np.ma.masked_invalid([one.behaviour for one in others]).mean(0).filled(np.nan)
                bar.update()
            opposite = trials.steered(replace(steer, vector=-steer.vector))
            arms.append(self._arm("opposite", opposite, trials, -abs(float(np.max(steer.strength)))))
            prompted = self._prompted(trials, sets.questions["test"], training)
            arms += [self._arm("prompted", prompted, trials)] if prompted else []
        shown = {"unsteered": trials.unsteered, "steered": chosen, **({"prompted": prompted} if prompted else {})}
        questions = _distinct(sets.questions["test"], settings.test_questions)[: min(_EXAMPLES, len(chosen.texts))]
        samples = [
            {"question": one.text or self.model.vocabulary.decode(one.prompt.ids)}
            | {name: own.texts[row] for name, own in shown.items()}
            for row, one in enumerate(questions)
        ]
        over_prompting = self._mean(chosen.behaviour - prompted.behaviour) if prompted else None
        return arms, [self._mean(chosen.behaviour - random), over_prompting], samples

    def _prompted(self, trials: Trials, questions: list[Question], training: list[Exchange]) -> Observed | None:
        """None where the longer prompts do not fit the context."""
        model, instruction = self.model, self.settings.positive_prompt
        try:
            prompts = {
                id(one): with_instruction(model, one, instruction)
                if instruction
                else with_examples(model, one, training)
                for one in questions
            }
            longest = max(self.settings.max_new_tokens, *(len(one.passage.targets) for one in training))
            model.vocabulary.check_length(max(prompts.values(), key=len), longest)
        except InterpError:
            return None
        return trials.prompted(prompts)

    def _arm(
        self, kind: ArmKind, own: Observed, trials: Trials, strength: float | None = None, layer: int | None = None
    ) -> Arm:
        usual, budget = trials.unsteered, self.settings.budget or 0
        fluent = (own.perplexity or 0) <= (1 + budget) * (usual.perplexity or 0)
        fluent = fluent and (own.repetition or 0) <= (usual.repetition or 0) + _MORE_REPETITION
        return Arm(kind, layer, strength, self._mean(own.behaviour), own.perplexity, own.repetition, own.kl, fluent)

    def _mean(self, values: Floats) -> Estimate | None:
        known = values[np.isfinite(values)]
        return estimate_mean(known, seed=self.settings.seed) if len(known) else None


def _distinct(questions: list[Question], most: int | None) -> list[Question]:
    distinct = list({tuple(one.prompt.ids): one for one in questions}.values())
    return evenly(distinct, most or len(distinct))
