"""Localisation per stratum, after Lee and Kim, with our held-out choice, balance and baselines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.settings import checked
from interp.analyzers.recall.blocks import Route, route_effects
from interp.analyzers.recall.localisation_view import (
    BlockEdge,
    KnownFacts,
    LocalisationFindings,
    LocalisationResult,
    Stratum,
)
from interp.analyzers.recall.measurements import LEAST_POINTS
from interp.analyzers.recall.strata import (
    Case,
    answer_weights,
    choose_donors,
    grouped,
    halves,
    known,
    read_cases,
    without_subject,
)
from interp.engine import Model, OneDNNMatmul, Prompt
from interp.errors import InterpError, counted, suggest
from interp.progress import progress_bar
from interp.stats import estimate_mean, estimate_ratio

_RECEIVERS = 3


@checked
@dataclass(frozen=True, kw_only=True)
class Localisation:
    """Factual recall: the largest share of the residual's effect that one block sends to one of the last three."""

    by: Literal["stratum", "relation"] = "stratum"
    """What to report separately. Where no fact has a stratum, all are one."""
    relations: list[str] | None = None
    """Use only these."""
    facts: int = 100
    """The most known facts to use in each stratum."""
    donors: PositiveInt = 20
    """The most donors for each fact."""
    min_facts: int = 20
    """A stratum with fewer known facts that have a donor gets counts only."""
    balance: bool = True
    """Weight facts so that every answer counts equally."""
    drop_bad: bool = False
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "localisation"
    result_type: ClassVar[type] = LocalisationResult

    def __post_init__(self) -> None:
        if not 4 <= self.min_facts <= self.facts:
            raise InterpError(
                "localisation needs 4 <= min_facts <= facts, to choose on one half and report on the other; not "
                f"min_facts={self.min_facts} and facts={self.facts}."
            )

    def run(self, model: Model, prompts: Sequence[Prompt]) -> LocalisationResult:
        if model.n_layers < 2:
            raise InterpError(
                f"Localisation needs two blocks or more, and interp finds {model.n_layers} in {model.name}."
            )
        refuse_edits(model, self.name)
        cases, valid = read_cases(model, prompts, self.drop_bad)
        strata, cautions = self._strata(cases), valid.cautions
        if repeats := len(valid.kept) - len(cases):
            cautions.append(f"Left out {counted(repeats, 'repeated prompt')}.")
        with OneDNNMatmul(model.device):
            found = [self._stratum(model, name, members) for name, members in strata.items()]
        cautions += [f"{stratum.name}: {stratum.caution}" for stratum in found if stratum.caution]
        used = {index: row for row, index in enumerate(sorted(i for stratum in found for i in stratum.used))}
        # From places among the prompts that were given, to places among the result's.
        found = [replace(s, used=[used[i] for i in s.used], held_out=[used[i] for i in s.held_out]) for s in found]
        findings = LocalisationFindings(found, len(cases) - sum(map(len, strata.values())), valid.dropped)
        kept = [case.prompt for case in cases if case.index in used]
        return LocalisationResult.of(self, model, kept, findings, cautions=cautions)

    def _strata(self, cases: list[Case]) -> dict[str, list[Case]]:
        present = sorted({case.relation for case in cases})
        for relation in self.relations or ():
            if relation not in present:
                raise InterpError(f"No fact has the relation {relation!r}.{suggest(relation, present)}")
        cases = [case for case in cases if not self.relations or case.relation in self.relations]
        if self.by == "stratum" and all(case.stratum is None for case in cases):
            return {"all": cases}
        groups = grouped(cases, lambda case: getattr(case, self.by))
        return {str(name): groups[name] for name in sorted(groups, key=str) if name is not None}

    def _stratum(self, model: Model, name: str, cases: list[Case]) -> Stratum:
        random, recalled = Random(f"{name} {self.seed}"), known(model, cases)
        unprompted, guessed = without_subject(model, cases)
        kept = [case for case in cases if case in recalled]
        donors = choose_donors(kept, self.facts, self.donors, random)
        split = halves(list(donors), random)
        found = Stratum(
            name=name,
            facts=len(cases),
            known=len(kept),
            relations={
                str(relation): KnownFacts(len(members), len(recalled.intersection(members)))
                for relation, members in grouped(cases, lambda case: case.relation).items()
            },
            known_answers=dict(Counter(str(case.prompt.prompt.answer) for case in kept).most_common()),
            known_without_subject=len(recalled & unprompted),
            guessed_without_subject=len(guessed),
        )
        if len(donors) < self.min_facts or not all(split):
            thin = (
                f"too thin to measure. The model knows {len(kept)} of {len(cases)} facts, of which {len(donors)} have "
                f"a known donor with another answer, and min_facts is {self.min_facts}."
            )
            return replace(found, caution=thin)
        with progress_bar(None, f"localisation, {name}", "pair") as bar:
            return self._measure(model, found, donors, split, bar)

    def _measure(
        self, model: Model, found: Stratum, donors: dict[Case, list[Case]], split: tuple[list[int], list[int]], bar: Any
    ) -> Stratum:
        cases, layers, seed = list(donors), model.n_layers, self.seed
        choosing, held = split
        receivers = range(max(layers - _RECEIVERS, 1), layers)
        ends = [(sender, receiver) for receiver in receivers for sender in range(receiver)]
        edges = [Route(*pair) for pair in ends]
        pairs = sum(map(len, donors.values()))
        bar.total = pairs + sum(len(donors[cases[row]]) for row in held)
        effects = route_effects(model, donors, [*map(Route, range(layers)), *edges], seed, bar.update)
        by_module, by_edge = effects[:, :layers], effects[:, layers:]

        every, weights = self._weights(cases), self._weights([cases[row] for row in held])
        everywhere = largest_ratio(by_module, by_edge, edges, every)
        found = replace(
            found,
            used=[case.index for case in cases],
            held_out=[cases[row].index for row in held],
            pairs=pairs,
            modules=[estimate_mean(column, every, seed) for column in by_module.T],
            edges=[
                BlockEdge(sender, receiver, estimate_mean(column, every, seed))
                for (sender, receiver), column in zip(ends, by_edge.T, strict=True)
            ],
            effective_facts=weights.sum() ** 2 / (weights**2).sum(),
            in_sample=everywhere[1] if everywhere else None,
        )
        chosen = largest_ratio(
            by_module[choosing], by_edge[choosing], edges, self._weights([cases[row] for row in choosing])
        )
        if chosen is None:
            return replace(found, caution="no block's module effect reaches 1 point, so there is no ratio.")
        route = edges[chosen[0]]
        found = replace(found, sender=route.sender, receiver=route.receiver)
        module = weights * by_module[held, route.sender]
        if (points := module.sum() / weights.sum()) < LEAST_POINTS:
            weak = f"block {route.sender} was chosen, but its held-out module effect is {points:.2f} points, below 1."
            return replace(found, caution=weak)

        aimless = Route(route.sender, route.receiver, random=True)
        control = route_effects(model, {cases[row]: donors[cases[row]] for row in held}, [aimless], seed, bar.update)
        few = (
            f"thin. Balanced by answer, the {len(held)} held-out facts count as {found.effective_facts:.1f}, so "
            "the interval is itself uncertain."
        )
        return replace(
            found,
            localisation=estimate_ratio([weights * by_edge[held, chosen[0]]], [module], seed),
            control=estimate_ratio([weights * control[:, 0]], [module], seed),
            caution=few if found.effective_facts < self.min_facts // 2 else None,
        )

    def _weights(self, cases: list[Case]) -> NDArray[np.float64]:
        return np.array(answer_weights(cases)) if self.balance else np.ones(len(cases))


def largest_ratio(
    by_module: NDArray[np.float64], by_edge: NDArray[np.float64], edges: Sequence[Route], weights: NDArray[np.float64]
) -> tuple[int, float] | None:
    """Which edge has the largest effect relative to its sender's module effect, and that ratio."""
    module, edge = (np.average(effects, axis=0, weights=weights) for effects in (by_module, by_edge))
    ratios = [(i, edge[i] / module[e.sender]) for i, e in enumerate(edges) if module[e.sender] >= LEAST_POINTS]
    return max(ratios, key=lambda found: found[1], default=None)
