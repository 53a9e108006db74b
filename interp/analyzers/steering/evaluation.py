"""The one evaluation of every steer: its effect, its cost on neutral text, and random directions of the same size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from interp.analyzers.fitting.steer import Steer, random_steers
from interp.analyzers.steering.background import Genres
from interp.analyzers.steering.scoring import PassageScorer, Scores
from interp.engine import Model
from interp.report import Table, number, with_interval
from interp.stats import Estimate, estimate_mean

Effect = TypeVar("Effect")
"""A method's own figures for one steer."""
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
class SteerScores(Generic[Effect]):
    """One steer's effect, and its cost on neutral text."""

    effect: Effect
    cost: dict[str, Cost]

    @property
    def rise(self) -> float:
        """The rise in perplexity in the genre that suffers most."""
        return max(cost.rise.value for cost in self.cost.values())


class SteerEvaluation(Generic[Effect]):
    """Held-out examples of an effect, and held-out neutral text, on which any number of steers can be tried."""

    def __init__(
        self,
        model: Model,
        effects: Callable[[Sequence[Steer | None]], Sequence[Effect]],
        neutral: Genres,
        sites: Sequence[str],
    ) -> None:
        self._effects = effects
        self._neutral = {genre: PassageScorer(model, windows, sites, kl=True) for genre, windows in neutral.items()}

    def outcomes(self, steers: Sequence[Steer | None]) -> list[SteerScores[Effect]]:
        costs: list[dict[str, Cost]] = [{} for _ in steers]
        for genre, scorer in self._neutral.items():
            unsteered, *steered = scorer.score([None, *steers])
            for cost, scores in zip(costs, steered, strict=True):
                cost[genre] = _cost(scores, unsteered)
        return list(map(SteerScores, self._effects(steers), costs))

    def beside_controls(
        self, steer: Steer, random: int, seed: int, controls: Mapping[str, Steer] | None = None
    ) -> dict[str, SteerScores[Effect]]:
        """By name: `unsteered`, `fitted`, `random_1` and so on, and the method's own controls."""
        scrambled = {f"random_{index}": one for index, one in enumerate(random_steers(steer, random, seed), 1)}
        steers = {"unsteered": None, "fitted": steer, **scrambled, **(controls or {})}
        return dict(zip(steers, self.outcomes(list(steers.values())), strict=True))


def random_outcomes(outcomes: Mapping[str, Effect]) -> list[Effect]:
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


_CAPTIONS = {"opposite": "opposite sign"}


def steer_name(key: str) -> str:
    return _CAPTIONS.get(key, key.replace("_", " "))


def cost_table(costs: Mapping[str, Mapping[str, Cost]], title: str = "Cost on held-out neutral text") -> Table:
    """From each steer's cost in each genre."""
    rows = [
        {
            "text": "" if index else genre,
            "steer": steer_name(name),
            "perplexity": number(own[genre].perplexity, ".2f" if own[genre].perplexity < 1e5 else ".2g"),
            "rise (95% interval)": "" if name == "unsteered" else _rise(own[genre].rise),
            "KL": number(own[genre].kl.value, ".3f"),
            "tokens moved": f"{own[genre].moved:.1%}",
        }
        for genre in next(iter(costs.values()))
        for index, (name, own) in enumerate(costs.items())
    ]
    return Table.of(
        rows,
        title,
        "KL is from the unsteered model, in nats per token. A random steer moves the same tokens as the fitted one, "
        "by the same lengths.",
        marked=[index for index, row in enumerate(rows) if row["steer"] == "fitted"],
    )


def _rise(rise: Estimate) -> str:
    return with_interval(rise, "+.1%") if rise.value < 100 else "over 100 times"
