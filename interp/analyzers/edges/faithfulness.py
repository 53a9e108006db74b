"""The settings of faithfulness, and the circuits that it runs: the given ones, and random ones of their size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from interp.analyzers.base.guards import refuse_other_model
from interp.analyzers.base.result import Result
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import Metric
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.ablation_runs import AblationRuns
from interp.analyzers.edges.candidates import CandidateCircuit, read_candidate, refuse_numbers
from interp.analyzers.edges.circuit_set import CircuitSet
from interp.analyzers.edges.faithfulness_view import (
    CircuitFindings,
    FaithfulnessResult,
    FaithfulnessRun,
    RankingFindings,
)
from interp.analyzers.edges.replacements import Replacement
from interp.analyzers.edges.scores import SHARES, CircuitScore, Scale, cmd, cpr, score_circuits, sizes
from interp.analyzers.edges.units import KINDS
from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.stats import Controlled, Floats, Ints

_DRAWS_FOR_A_CIRCUIT, _DRAWS_FOR_A_RANKING = 20, 5

_Measure = Callable[[], tuple[Scale, FaithfulnessRun]]
"""Runs the circuits that have been entered."""


@checked
@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    """How much of the behaviour a circuit keeps when all else is ablated, beside random circuits of its size."""

    circuit: Annotated[Any, AfterValidator(refuse_numbers)]
    """Heads (`"9.9"`, `"5.5@S2"`), MLPs, neurons, features or edges; or a result that ranks them, or its path."""
    size: PositiveInt | None = None
    """Score only this many of a result's largest parts. By default a ranking gets curves, CPR and CMD."""
    knockout: bool = False
    """Ablate the circuit and keep the rest, to ask whether the behaviour needs it."""
    metric: Metric = "logit_diff"
    """`logit_diff`, `prob`, `kl`, or a function `(logits, answers) -> [prompt]`."""
    replacement: Replacement = "corrupt"
    """What an ablated part carries: its `corrupt` value, its template's `mean`, or `zero`."""
    controls: Annotated[int, Field(ge=2)] | None = None
    """How many random circuits to draw: by default 20, or for a ranking 5 at each size."""
    higher_is_better: bool | None = None
    """Of the function that a ranking was scored by. It is needed only if that ranking had no corrupt prompts."""
    check_model: bool = True
    """Whether to refuse a circuit that was found on another model."""
    sae: Any = None
    """The SAE whose features the circuit names."""
    sae_id: str | None = None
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
        reader = UnitReader.of(model, self.sae, self.sae_id)
        candidate = self._oriented(read_candidate(self.circuit).on(reader))
        runs = AblationRuns(
            self.name, reader, prompts, self.metric, self.replacement, self.drop_bad, candidate.places, candidate.kinds
        )
        circuits, source = CircuitSet(runs, candidate, self.knockout), candidate.source
        if self.check_model and source:
            refuse_other_model(source.model, model, "To see whether it carries over, set check_model=False.")
        whole_ranking = candidate.importance is not None and self.size is None
        random, draws = (
            np.random.default_rng(self.seed),
            _DRAWS_FOR_A_RANKING if whole_ranking else _DRAWS_FOR_A_CIRCUIT,
        )
        orders = [random.permutation(circuits.total) for _ in range(self.controls or draws)]
        found_on = {tuple(prompt.get("token_ids", ())) for prompt in (source.prompts if source else ())}

        def measured() -> tuple[Scale, FaithfulnessRun]:
            circuits.run(self.name)
            scale = Scale(circuits.values(circuits.FULL), circuits.values(circuits.EMPTY), self.metric, self.seed)
            return scale, FaithfulnessRun(
                **vars(runs.record(scale.full.mean(), scale.floor.mean())),
                unit=candidate.unit,
                kinds=[KINDS[kind] for kind in candidate.kinds] if candidate.kinds[1:] else None,
                total=circuits.total,
                source={key: getattr(source, key) or None for key in ("analyzer", "settings", "model")}
                if source
                else None,
                overlap=sum(tuple(prompt.ids) in found_on for prompt in runs.prompts) if found_on else None,
            )

        scale, findings = (self._curves if whole_ranking else self._single)(circuits, orders, measured)
        cautions = [*runs.cautions, *_cautions(scale, len(runs.prompts), findings.overlap)]
        return FaithfulnessResult.of(self, model, runs.prompts, findings, cautions=cautions)

    def _oriented(self, candidate: CandidateCircuit) -> CandidateCircuit:
        if candidate.oriented or candidate.importance is None or not (self.size is None or self.knockout):
            return candidate
        if self.higher_is_better is None:
            raise InterpError(
                "The ranking has no gap between a clean and a corrupt run to tell which way its metric is better. Set "
                "higher_is_better=True, or False for a loss."
            )
        return candidate if self.higher_is_better else replace(candidate, importance=-candidate.importance)

    def _single(self, circuits: CircuitSet, orders: list[Ints], measured: _Measure) -> tuple[Scale, CircuitFindings]:
        parts = circuits.chosen(self.size)
        given, draws = circuits.enter(parts), [circuits.enter(circuits.like(parts, order)) for order in orders]
        scale, run = measured()
        ours, control = (score_circuits(circuits.values(one), circuits.kept(one), scale) for one in (given, draws))
        ours = replace(ours, size=len(parts))
        return scale, CircuitFindings(**vars(run), **vars(ours), members=circuits.names(parts), control=control)

    def _curves(self, circuits: CircuitSet, orders: list[Ints], measured: _Measure) -> tuple[Scale, RankingFindings]:
        counts = sizes(circuits.total)
        importance, magnitude, *random = (
            [circuits.enter(order[:size]) for size in counts]
            for order in (circuits.ranking(signed=True), circuits.ranking(signed=False), *orders)
        )
        draws = np.array(random)
        scale, run = measured()

        def curve(entries: Any) -> list[CircuitScore]:
            return [
                replace(score_circuits(circuits.values(entry), circuits.kept(entry), scale), share=share, size=size)
                for share, size, entry in zip(SHARES, counts, entries, strict=True)
            ]

        def area(of: Callable[[Floats], Floats], entries: list[int]) -> Controlled | None:
            ours = scale.over_prompts(circuits.values(entries), of)
            return Controlled(**vars(ours), control=scale.over_draws(circuits.values(draws), of)) if ours else None

        curves = {"importance": curve(importance), "magnitude": curve(magnitude), "control": curve(draws.T)}
        return scale, RankingFindings(**vars(run), curves=curves, cpr=area(cpr, importance), cmd=area(cmd, magnitude))


def _cautions(scale: Scale, prompts: int, overlap: int | None) -> list[str]:
    cautions = []
    if overlap:
        cautions.append(
            f"The circuit was found on {overlap} of these {prompts} prompts, which flatters it. "
            "Score it on held-out prompts."
        )
    gap = f"The whole model scores {scale.full.mean():.4g} and the empty circuit {scale.floor.mean():.4g}"
    if not scale.defined:
        cautions.append(f"{gap}. That gap is too near zero to divide by, so there is no normalised faithfulness.")
    elif prompts > 1 and not scale.steady:
        cautions.append(f"{gap}, a gap within the noise of these prompts, so faithfulness has no interval.")
    return cautions
