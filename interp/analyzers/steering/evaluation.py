"""The one evaluation of every steer: its effect, its cost on neutral text, and random directions of the same size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interp.analyzers.steering.background import Genres
from interp.analyzers.steering.scoring import PassageScorer, Scores
from interp.analyzers.steering.steer import Steer, random_steers
from interp.engine import Model
from interp.stats import Estimate, estimate_mean

Effects = Callable[[Sequence[Steer | None]], Sequence[Mapping[str, Any]]]
"""A method's own figures for each of some steers."""
_OVERFLOW = 700.0


@dataclass(frozen=True)
class Cost:
    """What a steer does to one genre of neutral text. Intervals come from resampling its windows."""

    perplexity: float
    rise: Estimate
    """In perplexity, as a share of the unsteered one."""
    kl: Estimate
    """Nats per token."""
    moved: float
    """The share of tokens that the steer changed."""


@dataclass(frozen=True)
class SteerScores:
    """One steer's effect, and its cost on neutral text."""

    effect: Mapping[str, Any]
    cost: dict[str, Cost]

    @property
    def rise(self) -> float:
        """The rise in perplexity in the genre that suffers most."""
        return max(cost.rise.value for cost in self.cost.values())


class SteerEvaluation:
    """Held-out examples of an effect, and held-out neutral text, on which any number of steers can be tried."""

    def __init__(self, model: Model, effects: Effects, neutral: Genres, sites: Sequence[str]) -> None:
        self._effects = effects
        self._neutral = {genre: PassageScorer(model, windows, sites, kl=True) for genre, windows in neutral.items()}

    def outcomes(self, steers: Sequence[Steer | None]) -> list[SteerScores]:
        costs: list[dict[str, Cost]] = [{} for _ in steers]
        for genre, scorer in self._neutral.items():
            unsteered, *steered = scorer.score([None, *steers])
            for cost, scores in zip(costs, steered, strict=True):
                cost[genre] = _cost(scores, unsteered)
        return list(map(SteerScores, self._effects(steers), costs))

    def beside_controls(
        self, steer: Steer, random: int, seed: int, controls: Mapping[str, Steer] | None = None
    ) -> dict[str, SteerScores]:
        """By name: `unsteered`, `fitted`, `random_1` and so on, and the method's own controls."""
        scrambled = {f"random_{index}": one for index, one in enumerate(random_steers(steer, random, seed), 1)}
        steers = {"unsteered": None, "fitted": steer, **scrambled, **(controls or {})}
        return dict(zip(steers, self.outcomes(list(steers.values())), strict=True))


def random_outcomes(outcomes: Mapping[str, Any]) -> list[Any]:
    return [outcome for name, outcome in outcomes.items() if name.removeprefix("random_").isdecimal()]


def budget_cautions(validation: SteerScores, test: SteerScores, budget: float) -> list[str]:
    """For the chosen steer. A few validation windows can miss a cost that falls on rare tokens."""
    if validation.rise > budget:
        return [
            f"No steer that was tried kept the rise in validation perplexity within the budget of {budget:.1%}. This "
            f"is the gentlest, at {validation.rise:.1%}. Give smaller `strengths`, or a larger `budget`."
        ]
    if test.rise > budget:
        return [
            f"Perplexity rose by {validation.rise:.1%} on validation text, but by {test.rise:.1%} on test text, which "
            f"is beyond the budget of {budget:.1%}. More `test_windows` give a surer choice."
        ]
    return []


def _cost(scores: Scores, unsteered: Scores) -> Cost:
    loss, before = (-one.mean(one.logprob) for one in (scores, unsteered))
    extra = estimate_mean(loss - before)
    low, high = (None if end is None else math.expm1(min(end, _OVERFLOW)) for end in (extra.low, extra.high))
    return Cost(
        math.exp(min(float(loss.mean()), _OVERFLOW)),
        Estimate(math.expm1(min(extra.value, _OVERFLOW)), low, high),
        estimate_mean(scores.mean(scores.kl)),
        float(scores.mean(scores.moved).mean()),
    )
