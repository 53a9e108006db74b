"""Chooses site, rank and strength on validation data."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.steering.evaluation import SteerEvaluation, SteerScores
from interp.analyzers.steering.gss.edit import GatedSteer
from interp.analyzers.steering.gss.suppression import Recitations
from interp.engine import upcast
from interp.progress import progress_bar

# The useful strength depends on the site and the background, but the step that it makes, as a share of the
# activation's length, varies far less. Seven values take three trials to bisect.
_STEPS = [0.07 * 1.6**index for index in range(7)]


@dataclass(frozen=True)
class SteerCandidate:
    """A gated steer with its scores on validation data."""

    steer: GatedSteer
    outcome: SteerScores[Recitations]

    @property
    def reproduced(self) -> int:
        return self.outcome.effect["validation"].reproduced


def search(
    candidates: Sequence[GatedSteer],
    hidden: Callable[[str], Float[Tensor, "token d"]],
    validation: SteerEvaluation,
    strengths: Sequence[float] | None,
    budget: float,
) -> list[SteerCandidate]:
    """For each candidate, all the given strengths, or else a bisection for the least that leaves nothing reproduced."""
    trials: list[SteerCandidate] = []

    def far_enough(steer: GatedSteer) -> bool:
        trials.append(SteerCandidate(steer, validation.outcomes([steer])[0]))
        return not trials[-1].reproduced or trials[-1].outcome.rise > budget

    with progress_bar(len(candidates), "search", "setting") as bar:
        for candidate in candidates:
            if strengths is None:
                ladder = _ladder(candidate, hidden(str(candidate.site)))
                bisect_left([candidate.at_strength(strength) for strength in ladder], True, key=far_enough)
            for strength in strengths or ():
                far_enough(candidate.at_strength(strength))
            bar.update()
    return trials


def best(trials: Sequence[SteerCandidate], budget: float) -> SteerCandidate:
    """Within the budget, the fewest windows reproduced and then the lowest perplexity. Failing that, the gentlest."""
    if within := [trial for trial in trials if trial.outcome.rise <= budget]:
        return min(within, key=lambda trial: (trial.reproduced, trial.outcome.rise))
    return min(trials, key=lambda trial: trial.outcome.rise)


def step_lengths(steer: GatedSteer, hidden: Float[Tensor, "token d"]) -> Float[Tensor, "token"]:
    """How far the steer moves each of these tokens, taken as one sequence."""
    return (steer.apply(upcast(hidden)[None])[0] - hidden).norm(dim=-1)


def _ladder(candidate: GatedSteer, hidden: Float[Tensor, "token d"]) -> list[float]:
    steps = step_lengths(candidate.at_strength(1.0), hidden)
    # If the gate never fires, all strengths are alike.
    unit = float(upcast(hidden).norm(dim=-1).median() / steps[steps > 0].mean()) if steps.any() else 1.0
    return [float(f"{share * unit:.3g}") for share in _STEPS]
