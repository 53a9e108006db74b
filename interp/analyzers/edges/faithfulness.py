"""The settings of faithfulness, and the circuits that it runs: the given ones, and random ones of their size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from interp.analyzers.edges import scores
from interp.analyzers.edges.candidates import Candidate, read_candidate, refuse_numbers
from interp.analyzers.edges.faithfulness_view import FaithfulnessResult
from interp.analyzers.edges.replacements import Replacement
from interp.analyzers.edges.roster import Roster
from interp.analyzers.edges.scores import Array, Scale
from interp.analyzers.edges.trials import Trials
from interp.analyzers.guards import refuse_other_model
from interp.analyzers.metrics import Metric
from interp.analyzers.result import Result
from interp.analyzers.settings import checked
from interp.engine import Model, Prompt
from interp.errors import InterpError

_DRAWS_FOR_A_CIRCUIT, _DRAWS_FOR_A_RANKING = 20, 5


@checked
@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    """How much of the behaviour a circuit keeps when all else is ablated, beside random circuits of its size."""

    circuit: Annotated[Any, AfterValidator(refuse_numbers)]
    """Heads (`"9.9"`, `(9, 9)`, `"5.5@S2"`), edges, or a result of eap, acc or a sweep over heads, or its path."""
    size: PositiveInt | None = None
    """Score only this many of a result's largest edges or heads. By default a ranking gets curves, CPR and CMD."""
    knockout: bool = False
    """Ablate the circuit and keep the rest, to ask whether the behaviour needs it."""
    metric: Metric = "logit_diff"
    replacement: Replacement = "corrupt"
    controls: Annotated[int, Field(ge=2)] | None = None
    """How many random circuits to draw: by default 20, or for a ranking 5 at each size."""
    higher_is_better: bool | None = None
    """Of the function that a ranking was scored by. It is needed only if that ranking had no corrupt prompts."""
    check_model: bool = True
    """Whether to refuse a circuit that was found on another model."""
    drop_bad: bool = False
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "faithfulness"
    result_type: ClassVar[type] = FaithfulnessResult

    def __post_init__(self) -> None:
        candidate = read_candidate(self.circuit)
        if self.knockout and candidate.importance is not None and self.size is None:
            raise InterpError("faithfulness.knockout of a ranking needs a `size`: how many of its first to ablate.")
        if candidate.source is None and self.size is not None:
            raise InterpError("faithfulness.size picks from a result, not from a list.")
        if isinstance(self.circuit, Mapping) and "analyzer" in self.circuit:  # recorded briefly, as a Result is
            object.__setattr__(self, "circuit", Result.from_dict(self.circuit))
        elif isinstance(self.circuit, set | frozenset):
            object.__setattr__(self, "circuit", sorted(self.circuit, key=str))

    def run(self, model: Model, prompts: Sequence[Prompt]) -> FaithfulnessResult:
        candidate = self._oriented(read_candidate(self.circuit))
        trials = Trials(self.name, model, prompts, self.metric, self.replacement, self.drop_bad, candidate.places)
        roster, random = Roster(trials, candidate, self.knockout), np.random.default_rng(self.seed)
        if self.check_model:
            remedy = "To see whether it carries over, set check_model=False."
            refuse_other_model((candidate.source or {}).get("model"), model, remedy)
        whole_ranking = candidate.importance is not None and self.size is None
        findings = self._curves(roster, random) if whole_ranking else self._single(roster, random)

        scale = self._scales(roster)["faithfulness"]
        overlap = _overlap(candidate, trials)
        cautions = [*trials.cautions, *_cautions(candidate, trials, scale, overlap)]
        source = candidate.source and {key: candidate.source.get(key) for key in ("analyzer", "settings", "model")}
        findings |= {"unit": candidate.unit, "total": roster.total, "source": source, "overlap": overlap}
        findings |= {"full": scale.full.mean(), "empty": scale.floor.mean(), **trials.record}
        return FaithfulnessResult.of(self, model, trials.prompts, cautions=cautions, **findings)

    def _oriented(self, candidate: Candidate) -> Candidate:
        if candidate.oriented or candidate.importance is None or not (self.size is None or self.knockout):
            return candidate
        if self.higher_is_better is None:
            raise InterpError(
                "The ranking has no gap between a clean and a corrupt run to tell which way its metric is better. Set "
                "higher_is_better=True, or False for a loss."
            )
        return candidate if self.higher_is_better else replace(candidate, importance=-candidate.importance)

    def _single(self, roster: Roster, random: np.random.Generator) -> dict[str, Any]:
        parts = roster.chosen(self.size)
        given = roster.enter(parts)
        draws = [roster.enter(order[: len(parts)]) for order in self._orders(roster, random, _DRAWS_FOR_A_CIRCUIT)]
        roster.run(self.name)
        scales = self._scales(roster)
        return {
            "members": roster.names(parts),
            "size": len(parts),
            "kept": roster.kept(given),
            **scores.scored(roster.values(given), scales),
            "control": {"kept": roster.kept(draws), **scores.scored_draws(roster.values(draws), scales)},
        }

    def _curves(self, roster: Roster, random: np.random.Generator) -> dict[str, Any]:
        sizes = scores.sizes(roster.total)

        def enter(order: NDArray[np.int64]) -> list[int]:
            return [roster.enter(order[:size]) for size in sizes]

        ranked = {"importance": enter(roster.ranking(signed=True)), "magnitude": enter(roster.ranking(signed=False))}
        draws = np.array([enter(order) for order in self._orders(roster, random, _DRAWS_FOR_A_RANKING)])
        roster.run(self.name)
        scales = self._scales(roster)

        def curve(entries: Any, score: Callable[[Array, dict[str, Scale]], dict[str, Any]]) -> list[dict[str, Any]]:
            return [
                {"share": share, "size": size, "kept": roster.kept(entry), **score(roster.values(entry), scales)}
                for share, size, entry in zip(scores.SHARES, sizes, entries, strict=True)
            ]

        def area(of: Callable[[Array], Array], order: str) -> dict[str, Any] | None:
            scale = scales["faithfulness"]
            ours = scale.over_prompts(roster.values(ranked[order]), of)
            return None if ours is None else {**vars(ours), "control": scale.over_draws(roster.values(draws), of)}

        curves = {order: curve(entries, scores.scored) for order, entries in ranked.items()}
        return {
            "curves": {**curves, "control": curve(draws.T, scores.scored_draws)},
            "cpr": area(scores.cpr, "importance"),
            "cmd": area(scores.cmd, "magnitude"),
        }

    def _orders(self, roster: Roster, random: np.random.Generator, default: int) -> list[NDArray[np.int64]]:
        return [random.permutation(roster.total) for _ in range(self.controls or default)]

    def _scales(self, roster: Roster) -> dict[str, Scale]:
        full, empty = roster.values(roster.FULL), roster.values(roster.EMPTY)
        floors = {"faithfulness": empty, "ratio": np.zeros_like(full)}
        return {name: Scale(full, floor, self.metric, self.seed) for name, floor in floors.items()}


def _overlap(candidate: Candidate, trials: Trials) -> int | None:
    """How many of the prompts the circuit was found on; None if it does not say."""
    found_on = {tuple(prompt.get("token_ids", ())) for prompt in (candidate.source or {}).get("prompts", ())}
    return sum(tuple(prompt.ids) in found_on for prompt in trials.prompts) if found_on else None


def _cautions(candidate: Candidate, trials: Trials, scale: Scale, overlap: int | None) -> list[str]:
    cautions = []
    if overlap:
        cautions.append(
            f"The circuit was found on {overlap} of these {len(trials.prompts)} prompts, which flatters it. "
            "Score it on held-out prompts."
        )
    gap = f"The whole model scores {scale.full.mean():.4g} and the empty circuit {scale.floor.mean():.4g}"
    if not scale.defined:
        cautions.append(f"{gap}. That gap is too near zero to divide by, so there is no normalised faithfulness.")
    elif len(trials.prompts) > 1 and not scale.steady:
        cautions.append(f"{gap}, a gap within the noise of these prompts, so faithfulness has no interval.")
    return cautions
