"""The findings of fitted directions, and their verdict."""

from dataclasses import dataclass

from interp.analyzers.steering.contrast.behaviour import GapShift
from interp.analyzers.steering.contrast.directions import LayerDirection, Organisation
from interp.analyzers.steering.evaluation import SteerScores
from interp.analyzers.steering.fitted import SteerFindings
from interp.report import Verdict
from interp.stats import Estimate, Floats


@dataclass(frozen=True)
class StrengthShift(GapShift):
    """The shift at one strength."""

    strength: float


@dataclass(frozen=True)
class ContrastTrial(SteerScores[GapShift]):
    """One layer and strength, on validation data."""

    effect: GapShift
    layer: int
    strength: float


@dataclass(frozen=True)
class LevelRelations:
    """How the directions of the factors' levels relate."""

    transfer: list[list[float | None]]
    """The shift of each level's direction (rows) on the test pairs of each level (columns)."""
    test_pairs: list[int]
    cosines: Floats
    organisation: dict[str, Organisation | None]


@dataclass(frozen=True, kw_only=True)
class ContrastTest:
    """The chosen direction on held-out pairs, beside its controls."""

    prompt_effect: Estimate
    """The gap after the positive prompts minus that after the negative ones."""
    test: dict[str, SteerScores[GapShift]]
    random_shifts: list[float]
    flipped_shifts: list[float]
    """Of refits with the sides of random pairs swapped."""
    curve: list[StrengthShift]
    ablated_effect: Estimate
    randomly_ablated_effects: list[float]

    @property
    def verdict(self) -> Verdict:
        effect, random = self.prompt_effect, self.random_shifts
        if effect.at_least <= 0:
            swapped = " They move it the other way: are `answer` and `contrast` swapped?" if effect.at_most < 0 else ""
            reason = "The positive prompts themselves do not clearly favour the answer, so there is nothing to steer."
            return Verdict(False, reason + swapped)
        if self.test["fitted"].effect.shift.value <= max(random):
            reason = "random directions of the same length shifts the answer as far as the fitted one."
            return Verdict(False, f"One of {len(random)} {reason}")
        return Verdict(True, f"The direction shifts the answer further than each of {len(random)} random ones as long.")


@dataclass(frozen=True, kw_only=True)
class ContrastMetrics(ContrastTest):
    layer: int
    strength: float
    by_layer: list[LayerDirection]
    bag_of_words: Estimate
    between_levels: LevelRelations | None
    sizes: dict[str, int]
    left_out: int


@dataclass(frozen=True, kw_only=True)
class ContrastFindings(SteerFindings):
    metrics: ContrastMetrics
    levels: list[str]
    answers_given: bool
    trials: list[ContrastTrial]
