"""Tries steers on held-out questions: the behaviour, how fluent the text stays, and the KL from the unsteered model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.contrast.judges import Judge, Question, reply_text
from interp.analyzers.steering.contrast.replies import Exchange
from interp.analyzers.steering.passages import Passage
from interp.analyzers.steering.scoring import PassageScorer, Scores, score_plainly
from interp.engine import Model, Tokenized
from interp.errors import InterpError
from interp.stats import Floats, class_codes

_CLOSE, _TRIES = 0.03, 6
_OVERFLOW = 700.0


@dataclass(frozen=True)
class Observed:
    """What one steer, or one prompt, does."""

    behaviour: Floats
    """For each group of questions."""
    perplexity: float | None
    kl: float | None
    repetition: float | None = None
    texts: Sequence[str] = ()


class Trials(ABC):
    """Some held-out questions, and the text on which a steer's KL is measured."""

    unsteered: Observed

    def __init__(self, model: Model, passages: Sequence[Passage], sites: Sequence[str]) -> None:
        self._model, self._passages, self._cost = model, passages, PassageScorer(model, passages, sites, kl=True)
        self._costs: dict[Steer | None, Scores] = {}

    @abstractmethod
    def steered(self, steer: Steer) -> Observed: ...

    @abstractmethod
    def prompted(self, prompts: Mapping[int, Tokenized]) -> Observed:
        """With each question, known by its `id`, put in another way."""

    def kl(self, steer: Steer | None) -> float:
        scores = self._scores(steer)
        return float(scores.kl.sum() / scores.mask.sum())

    def at_equal_kl(self, steer: Steer, kl: float) -> Steer:
        """Rescaled to within 3% of that KL, by secants on logarithms. KL grows about as the strength squared."""
        tried: list[tuple[Steer, float]] = []
        while kl > 0 and len(tried) < _TRIES and (own := self.kl(steer)) > 0:
            tried.append((steer, math.log(own / kl)))
            if abs(miss := tried[-1][1]) < _CLOSE:
                break
            strengths: list[Any] = [one.strength for one, _ in tried[-2:]]
            slope = (miss - tried[-2][1]) / math.log(strengths[1] / strengths[0]) if tried[1:] else 2
            steer = steer.at_strength(strengths[-1] * math.exp(np.clip(-miss / np.clip(slope, 0.3, 4), -2, 2)))
        return min(tried, key=lambda one: abs(one[1]))[0] if tried else steer

    def _scores(self, steer: Steer | None) -> Scores:
        if steer not in self._costs:
            (self._costs[steer],) = self._cost.score([steer])
        return self._costs[steer]


class JudgedTrials(Trials):
    """Generates replies, with the same random draws under every steer. KL is on the unsteered replies."""

    def __init__(
        self,
        model: Model,
        questions: Sequence[Question],
        sites: Sequence[str],
        judge: Judge,
        sampling: Mapping[str, Any],
    ) -> None:
        self._model, self._questions, self._judge, self._sampling = model, questions, judge, sampling
        replies = self._generated([one.prompt for one in questions])
        super().__init__(model, self._as_passages(replies), sites)
        self.unsteered = self._observed(replies, 0.0)
        if np.isnan(self.unsteered.behaviour).all():
            raise InterpError("`judge` left out every reply. If they were cut off, raise `max_new_tokens`.")

    def steered(self, steer: Steer) -> Observed:
        with self._model.edit(steer.to(self._model.device)):
            replies = self._generated([one.prompt for one in self._questions])
        return self._observed(replies, self.kl(steer))

    def prompted(self, prompts: Mapping[int, Tokenized]) -> Observed:
        own, total = [prompts[id(one)] for one in self._questions], 0.0
        for prompt, passage in zip(own, self._passages, strict=True):
            fed = (passage.fed(), Passage.of(prompt.ids, passage.targets).fed())
            plain, told = (
                log_probabilities(self._model.capture(one, "logits", at=["predicting"])["logits"]) for one in fed
            )
            total += float((plain.exp() * (plain - told)).nansum())
        return self._observed(self._generated(own), total / sum(len(one.targets) for one in self._passages))

    def _generated(self, prompts: list[Tokenized]) -> list[list[int]]:
        return [ids for ids, _ in generate_in_steps(self._model, prompts, **self._sampling)]

    def _as_passages(self, replies: list[list[int]]) -> list[Passage]:
        return [Passage.of(one.prompt.ids, ids) for one, ids in zip(self._questions, replies, strict=True)]

    def _observed(self, replies: list[list[int]], kl: float) -> Observed:
        scores, groups = self._judge(self._questions, replies), class_codes([one.group for one in self._questions])
        judged = np.bincount(groups, np.isfinite(scores))
        means = np.bincount(groups, np.nan_to_num(scores)) / np.where(judged, judged, np.nan)
        texts = [reply_text(self._model, one, ids).text for one, ids in zip(self._questions, replies, strict=True)]
        fluency = _perplexity(score_plainly(self._model, self._as_passages(replies)))
        return Observed(means, fluency, kl, float(np.mean([*map(repetition, replies)])), texts)


class PreferenceTrials(Trials):
    """Without a judge: how much more a steer raises the log-probability of held-out replies with the trait than that
    of those without, for each token. Perplexity and KL are on neutral text."""

    def __init__(
        self, model: Model, exchanges: Sequence[Exchange], sites: Sequence[str], neutral: Sequence[Passage]
    ) -> None:
        super().__init__(model, neutral, sites)
        self._exchanges, self._replies = exchanges, PassageScorer(model, [one.passage for one in exchanges], sites)
        (self._before,) = self._replies.score([None])
        self.unsteered = Observed(self._shift(self._before), _perplexity(self._scores(None)), 0.0)

    def steered(self, steer: Steer) -> Observed:
        return Observed(self._shift(*self._replies.score([steer])), _perplexity(self._scores(steer)), self.kl(steer))

    def prompted(self, prompts: Mapping[int, Tokenized]) -> Observed:
        passages = []
        for one in self._exchanges:
            own, told, ids = one.question.prompt.ids, prompts[id(one.question)].ids, one.passage.ids
            shared = next(
                (at for at, (a, b) in enumerate(zip(own, ids, strict=False)) if a != b), min(len(own), len(ids))
            )
            whole = (*told[: len(told) - len(own) + shared], *ids[shared:])
            passages.append(Passage(whole, len(whole) - len(one.passage.targets)))
        return Observed(self._shift(score_plainly(self._model, passages)), None, None)

    def _shift(self, scores: Scores) -> Floats:
        """Each group's term of the difference between the two sides' means."""
        gains = scores.mean(scores.logprob - self._before.logprob).numpy()
        positive = np.array([one.positive for one in self._exchanges])
        terms = gains / np.where(positive, positive.sum(), -(~positive).sum())
        sums = np.bincount(class_codes([one.question.group for one in self._exchanges]), terms)
        return sums.astype(float) * len(sums)


def repetition(ids: Sequence[int]) -> float:
    """The share of a reply's trigrams that came before in it. A loop has low perplexity, and is not fluent."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def _perplexity(scores: Scores) -> float:
    return math.exp(min(float(-scores.logprob.sum(dtype=torch.float64) / scores.mask.sum()), _OVERFLOW))
