"""What the model does after a pair's prompts: the gap between two answers' log-probabilities, or a user's metric."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.counterfactual import metrics
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.contrast.pairs import ContrastPair
from interp.analyzers.steering.passages import Passage
from interp.analyzers.steering.scoring import PassageScorer
from interp.engine import Answers, Model, upcast
from interp.errors import InterpError
from interp.stats import Estimate, class_codes, estimate_mean

Gaps = NDArray[np.float64]
Measure = Callable[[str, Sequence[Steer | None]], list[Gaps]]
"""Each pair's figure after its `positive` or its `negative` prompt, under each steer."""


@dataclass(frozen=True)
class GapShift:
    """How far a steer moves the gap after the negative prompts."""

    shift: Estimate


class Behaviour:
    """Measures the gap on some pairs under any steers."""

    def __init__(
        self,
        model: Model,
        pairs: Sequence[ContrastPair],
        sites: Sequence[str],
        metric: Callable[..., Tensor] | None = None,
    ) -> None:
        self.pairs = pairs
        self._gaps = _answer_gaps(model, pairs, sites) if metric is None else _own_metric(model, pairs, metric)

    def __call__(self, steers: Sequence[Steer | None]) -> list[GapShift]:
        return [GapShift(self.over_groups(shift)) for shift in self.shifts(steers)]

    def shifts(self, steers: Sequence[Steer | None]) -> list[Gaps]:
        unsteered, *steered = self._gaps("negative", [None, *steers])
        return [gaps - unsteered for gaps in steered]

    def prompt_effects(self, steers: Sequence[Steer | None]) -> list[Estimate]:
        """The gap after the positive prompts minus that after the negative ones, with each steer on both."""
        sides = zip(self._gaps("positive", steers), self._gaps("negative", steers), strict=True)
        return [self.over_groups(positive - negative) for positive, negative in sides]

    def over_groups(self, values: Gaps) -> Estimate:
        """The mean over groups of each group's mean, with an interval from resampling groups."""
        groups = class_codes([pair.group for pair in self.pairs])
        return estimate_mean(np.bincount(groups, values) / np.bincount(groups))


def _answer_gaps(model: Model, pairs: Sequence[ContrastPair], sites: Sequence[str]) -> Measure:
    answers = [pair.answers or _most_affected(model, pair) for pair in pairs]
    scorers = {
        side: PassageScorer(
            model,
            [
                Passage.of(getattr(pair, side).ids, option)
                for pair, own in zip(pairs, answers, strict=True)
                for option in (*own.answer, *own.contrast)
            ],
            sites,
        )
        for side in ("positive", "negative")
    }

    def measure(side: str, steers: Sequence[Steer | None]) -> list[Gaps]:
        sums = (scores.logprob.double().sum(1).numpy() for scores in scorers[side].score(steers))
        return [both[::2] - both[1::2] for both in sums]

    return measure


def _own_metric(model: Model, pairs: Sequence[ContrastPair], metric: Callable[..., Tensor]) -> Measure:
    scorer = metrics.MetricScorer(model, metric, [pair.answers or Answers([], []) for pair in pairs])

    def under(steer: Steer | None, side: str) -> Gaps:
        with model.edit([] if steer is None else steer.to(model.device)):
            logits = model.capture([getattr(pair, side) for pair in pairs], "logits", at=-1)["logits"]
        if not (values := scorer.of_logits(logits).detach().cpu()).isfinite().all():
            raise InterpError("The metric is NaN or infinite for some prompt. Check it, or give smaller `strengths`.")
        return values.numpy()

    return lambda side, steers: [under(steer, side) for steer in steers]


def _most_affected(model: Model, pair: ContrastPair) -> Answers:
    """For a pair without answers: the tokens whose probability the positive prompt raises and lowers most."""
    positive, negative = upcast(model.capture([pair.positive, pair.negative], "logits", at=-1)["logits"]).softmax(-1)
    return Answers([[int((positive - negative).argmax())]], [[int((positive - negative).argmin())]])
