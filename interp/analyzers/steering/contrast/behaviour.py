"""What the model does after a pair's prompts: the gap between the log-probabilities of two answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.steering.contrast.pairs import Pair
from interp.analyzers.steering.passages import Passage
from interp.analyzers.steering.scoring import Scorer
from interp.analyzers.steering.steer import Steer, exact
from interp.engine import Answers, Model
from interp.stats.donors import class_codes
from interp.stats.estimates import Estimate, estimate_mean

Gaps = NDArray[np.float64]


class Behaviour:
    """Called with steers, it gives each one's `shift`: how far it moves the gap after the negative prompts."""

    def __init__(self, model: Model, pairs: Sequence[Pair], sites: Sequence[str]) -> None:
        self.pairs = pairs
        answers = [pair.answers or _most_affected(model, pair) for pair in pairs]
        self._scorers = {
            side: Scorer(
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

    def __call__(self, steers: Sequence[Steer | None]) -> list[dict[str, Any]]:
        return [{"shift": self.over_items(shift)} for shift in self.shifts(steers)]

    def shifts(self, steers: Sequence[Steer | None]) -> list[Gaps]:
        unsteered, *steered = self._gaps("negative", [None, *steers])
        return [gaps - unsteered for gaps in steered]

    def prompt_effects(self, steers: Sequence[Steer | None]) -> list[Estimate]:
        """The gap after the positive prompts minus that after the negative ones, with each steer on both."""
        sides = zip(self._gaps("positive", steers), self._gaps("negative", steers), strict=True)
        return [self.over_items(positive - negative) for positive, negative in sides]

    def over_items(self, values: Gaps) -> Estimate:
        """The mean over items of each item's mean, with an interval from resampling items."""
        items = class_codes([pair.item for pair in self.pairs])
        return estimate_mean(np.bincount(items, values) / np.bincount(items))

    def _gaps(self, side: str, steers: Sequence[Steer | None]) -> list[Gaps]:
        sums = (scores.logprob.double().sum(1).numpy() for scores in self._scorers[side].score(steers))
        return [both[::2] - both[1::2] for both in sums]


def _most_affected(model: Model, pair: Pair) -> Answers:
    """For a pair without answers: the tokens whose probability the positive prompt raises and lowers most."""
    positive, negative = exact(model.capture([pair.positive, pair.negative], "logits", at=-1)["logits"]).softmax(-1)
    return Answers([[int((positive - negative).argmax())]], [[int((positive - negative).argmin())]])
