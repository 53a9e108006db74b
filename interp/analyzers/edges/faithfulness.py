"""The settings of faithfulness, and the circuits that it runs: the given ones, and random ones of their size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from interp.analyzers.base.guards import refuse_other_model
from interp.analyzers.base.result import Result
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import Metric
from interp.analyzers.edges import scores
from interp.analyzers.edges.ablation_runs import AblationRuns
from interp.analyzers.edges.candidates import CandidateCircuit, read_candidate, refuse_numbers
from interp.analyzers.edges.circuit_set import CircuitSet
from interp.analyzers.edges.faithfulness_view import FaithfulnessResult
from interp.analyzers.edges.replacements import Replacement
from interp.analyzers.edges.scores import Array, Scale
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
        ablation_runs = AblationRuns(
            self.name, model, prompts, self.metric, self.replacement, self.drop_bad, candidate.places
        )
        circuit_set, random = CircuitSet(ablation_runs, candidate, self.knockout), np.random.default_rng(self.seed)
        if self.check_model:
            remedy = "To see whether it carries over, set check_model=False."
            refuse_other_model((candidate.source or {}).get("model"), model, remedy)
        whole_ranking = candidate.importance is not None and self.size is None
        findings = self._curves(circuit_set, random) if whole_ranking else self._single(circuit_set, random)

        scale = self._scales(circuit_set)["faithfulness"]
        overlap = _overlap(candidate, ablation_runs)
        cautions = [*ablation_runs.cautions, *_cautions(candidate, ablation_runs, scale, overlap)]
        source = candidate.source and {key: candidate.source.get(key) for key in ("analyzer", "settings", "model")}
        findings |= {"unit": candidate.unit, "total": circuit_set.total, "source": source, "overlap": overlap}
        findings |= {"full": scale.full.mean(), "empty": scale.floor.mean(), **ablation_runs.record}
        return FaithfulnessResult.of(self, model, ablation_runs.prompts, cautions=cautions, **findings)

    def _oriented(self, candidate: CandidateCircuit) -> CandidateCircuit:
        if candidate.oriented or candidate.importance is None or not (self.size is None or self.knockout):
            return candidate
        if self.higher_is_better is None:
            raise InterpError(
                "The ranking has no gap between a clean and a corrupt run to tell which way its metric is better. Set "
                "higher_is_better=True, or False for a loss."
            )
        return candidate if self.higher_is_better else replace(candidate, importance=-candidate.importance)

    def _single(self, circuit_set: CircuitSet, random: np.random.Generator) -> dict[str, Any]:
        parts = circuit_set.chosen(self.size)
        given = circuit_set.enter(parts)
        draws = [
            circuit_set.enter(order[: len(parts)]) for order in self._orders(circuit_set, random, _DRAWS_FOR_A_CIRCUIT)
        ]
        circuit_set.run(self.name)
        scales = self._scales(circuit_set)
        return {
            "members": circuit_set.names(parts),
            "size": len(parts),
            "kept": circuit_set.kept(given),
            **scores.scored(circuit_set.values(given), scales),
            "control": {"kept": circuit_set.kept(draws), **scores.scored_draws(circuit_set.values(draws), scales)},
        }

    def _curves(self, circuit_set: CircuitSet, random: np.random.Generator) -> dict[str, Any]:
        sizes = scores.sizes(circuit_set.total)

        def enter(order: NDArray[np.int64]) -> list[int]:
            return [circuit_set.enter(order[:size]) for size in sizes]

        ranked = {
            "importance": enter(circuit_set.ranking(signed=True)),
            "magnitude": enter(circuit_set.ranking(signed=False)),
        }
        draws = np.array([enter(order) for order in self._orders(circuit_set, random, _DRAWS_FOR_A_RANKING)])
        circuit_set.run(self.name)
        scales = self._scales(circuit_set)

        def curve(entries: Any, score: Callable[[Array, dict[str, Scale]], dict[str, Any]]) -> list[dict[str, Any]]:
            return [
                {
                    "share": share,
                    "size": size,
                    "kept": circuit_set.kept(entry),
                    **score(circuit_set.values(entry), scales),
                }
                for share, size, entry in zip(scores.SHARES, sizes, entries, strict=True)
            ]

        def area(of: Callable[[Array], Array], order: str) -> dict[str, Any] | None:
            scale = scales["faithfulness"]
            ours = scale.over_prompts(circuit_set.values(ranked[order]), of)
            return None if ours is None else {**vars(ours), "control": scale.over_draws(circuit_set.values(draws), of)}

        curves = {order: curve(entries, scores.scored) for order, entries in ranked.items()}
        return {
            "curves": {**curves, "control": curve(draws.T, scores.scored_draws)},
            "cpr": area(scores.cpr, "importance"),
            "cmd": area(scores.cmd, "magnitude"),
        }

    def _orders(self, circuit_set: CircuitSet, random: np.random.Generator, default: int) -> list[NDArray[np.int64]]:
        return [random.permutation(circuit_set.total) for _ in range(self.controls or default)]

    def _scales(self, circuit_set: CircuitSet) -> dict[str, Scale]:
        full, empty = circuit_set.values(circuit_set.FULL), circuit_set.values(circuit_set.EMPTY)
        floors = {"faithfulness": empty, "ratio": np.zeros_like(full)}
        return {name: Scale(full, floor, self.metric, self.seed) for name, floor in floors.items()}


def _overlap(candidate: CandidateCircuit, ablation_runs: AblationRuns) -> int | None:
    """How many of the prompts the circuit was found on; None if it does not say."""
    found_on = {tuple(prompt.get("token_ids", ())) for prompt in (candidate.source or {}).get("prompts", ())}
    return sum(tuple(prompt.ids) in found_on for prompt in ablation_runs.prompts) if found_on else None


def _cautions(candidate: CandidateCircuit, ablation_runs: AblationRuns, scale: Scale, overlap: int | None) -> list[str]:
    cautions = []
    if overlap:
        cautions.append(
            f"The circuit was found on {overlap} of these {len(ablation_runs.prompts)} prompts, which flatters it. "
            "Score it on held-out prompts."
        )
    gap = f"The whole model scores {scale.full.mean():.4g} and the empty circuit {scale.floor.mean():.4g}"
    if not scale.defined:
        cautions.append(f"{gap}. That gap is too near zero to divide by, so there is no normalised faithfulness.")
    elif len(ablation_runs.prompts) > 1 and not scale.steady:
        cautions.append(f"{gap}, a gap within the noise of these prompts, so faithfulness has no interval.")
    return cautions
