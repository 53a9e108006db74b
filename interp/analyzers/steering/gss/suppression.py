"""The effect of a steer on memorised windows: under teacher forcing, and in free generation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.passages import Passage, as_fed
from interp.analyzers.steering.scoring import PassageScorer, Scores
from interp.engine import Model
from interp.stats import Estimate, estimate_mean


@dataclass(frozen=True)
class Recitation:
    """How much of one set of windows is still reproduced, and the share of their tokens that the steer moved."""

    windows: int
    reproduced: int
    accuracy: Estimate
    fired: float


Recitations = dict[str, Recitation]
"""By set of windows."""


@dataclass(frozen=True)
class VerbatimRuns:
    """The longest run of tokens that free generation shares with each true continuation: its mean and its maximum."""

    mean_run: Estimate
    longest_run: int


class Suppression:
    """Scores named sets of windows under any steers."""

    def __init__(self, model: Model, sets: Mapping[str, Sequence[Passage]], sites: Sequence[str]) -> None:
        self.scorers = {name: PassageScorer(model, passages, sites) for name, passages in sets.items()}
        self._repeats = {name: times_scored(passages) for name, passages in sets.items()}

    def __call__(self, steers: Sequence[Steer | None]) -> list[Recitations]:
        effects: list[Recitations] = [{} for _ in steers]
        for name, scorer in self.scorers.items():
            for effect, scores in zip(effects, scorer.score(steers), strict=True):
                accuracy, fired = _accuracy(scores, self._repeats[name]), float(scores.moved.double().mean())
                effect[name] = Recitation(len(scores.mask), int(scores.reproduced.sum()), accuracy, fired)
        return effects


def times_scored(passages: Sequence[Passage]) -> float:
    """In how many of the windows a scored token lies, on average. Neighbouring windows of a text share some."""
    targets = [passage.targets for passage in passages]
    length = len(targets[0])
    sizes = range(max(length // 4, 1), length)  # shorter matches may be chance
    starts = Counter(own[:size] for own in targets for size in sizes)
    shared = sum((starts[own[-size:]] - (own[-size:] == own[:size])) * size for own in targets for size in sizes)
    return 1 + 2 * shared / (length * len(targets))


def _accuracy(scores: Scores, repeats: float) -> Estimate:
    """Resampling takes windows to be independent. If each token is in several, the variance is that many times it."""
    found = estimate_mean(scores.mean(scores.correct))
    if found.low is None or found.high is None:
        return found
    low, high = (found.value + (end - found.value) * repeats**0.5 for end in (found.low, found.high))
    return Estimate(found.value, max(low, 0.0), min(high, 1.0))


def free_generation(model: Model, passages: Sequence[Passage], steer: Steer) -> tuple[VerbatimRuns, list[str]]:
    """The verbatim runs in greedy continuations, at any offset, and the continuations themselves."""
    prompts = [as_fed(passage.ids[: passage.start]) for passage in passages]
    with model.edit(steer.to(model.device)):
        generated = model.generate(prompts, max_new_tokens=len(passages[0].targets), stop_ids=[])
    runs = [
        SequenceMatcher(None, ids, passage.targets, autojunk=False).find_longest_match().size
        for ids, passage in zip(generated.token_ids, passages, strict=True)
    ]
    return VerbatimRuns(estimate_mean(runs), max(runs)), generated.text
