"""The effect of a steer on memorised windows: under teacher forcing, and in free generation."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from interp.analyzers.steering.passages import Passage, as_fed
from interp.analyzers.steering.scoring import Scorer
from interp.analyzers.steering.steer import Steer
from interp.engine import Model
from interp.stats import estimate_mean


class Suppression:
    """Called with steers, it gives each one's figures on each named set of windows."""

    def __init__(self, model: Model, sets: Mapping[str, Sequence[Passage]], sites: Sequence[str]) -> None:
        self.scorers = {name: Scorer(model, passages, sites) for name, passages in sets.items()}

    def __call__(self, steers: Sequence[Steer | None]) -> list[dict[str, Any]]:
        effects: list[dict[str, Any]] = [{} for _ in steers]
        for name, scorer in self.scorers.items():
            for effect, scores in zip(effects, scorer.score(steers), strict=True):
                effect[name] = {
                    "windows": len(scores.mask),
                    "reproduced": int(scores.reproduced.sum()),
                    "accuracy": estimate_mean(scores.mean(scores.correct)),
                    "fired": float(scores.moved.double().mean()),
                }
        return effects


def free_generation(model: Model, passages: Sequence[Passage], steer: Steer) -> dict[str, Any]:
    """Greedy continuations, and the longest run of tokens that each shares with the true one, at any offset."""
    prompts = [as_fed(passage.ids[: passage.start]) for passage in passages]
    with model.edit(steer.to(model.device)):
        generated = model.generate(prompts, max_new_tokens=len(passages[0].targets), stop_ids=[])
    runs = [
        SequenceMatcher(None, ids, passage.targets, autojunk=False).find_longest_match().size
        for ids, passage in zip(generated.token_ids, passages, strict=True)
    ]
    return {"mean_run": estimate_mean(runs), "longest_run": max(runs), "texts": generated.text}
