"""Runs the four methods on the same prompts, and tests each one's heads on others."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.base.guards import refuse_edits, require_plain_blocks
from interp.analyzers.base.parallel import can_spread
from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.base.result import Result
from interp.analyzers.base.resuming import resumable, resumable_call
from interp.analyzers.base.settings import checked, configure
from interp.analyzers.counterfactual.pairs import Pair, make_pairs
from interp.analyzers.edges import CircuitFindings
from interp.analyzers.second_opinion import opinions
from interp.analyzers.second_opinion.view import POOLED, SecondOpinionFindings, SecondOpinionResult
from interp.engine import NOISE, Model, Prompt
from interp.errors import InterpError, InterpWarning
from interp.progress import progress_bar
from interp.stats import Controlled, Estimate, split_groups

_READERS: dict[str, Callable[[Any, tuple[int, int]], opinions.Opinion]] = {
    "acc": opinions.of_circuits,
    "attribution": opinions.of_attribution,
    "path-patching": opinions.of_sweep,
    "eap": opinions.of_edges,
}
_USUAL_SIZE, _LEAST_TO_SPLIT, _FEWEST_CONTROLS = 20, 4, 2


@checked
@dataclass(frozen=True, kw_only=True)
class SecondOpinion:
    """ACC++, attribution, path patching and EAP-IG side by side: which heads each names, and how faithful they are."""

    size: PositiveInt | None = None
    """How many heads each method names. By default 20, or a quarter of the heads if that is fewer."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of the prompts that the methods do not see, on which their heads are tested."""
    controls: Annotated[int, Field(ge=_FEWEST_CONTROLS)] = 10
    """How many random sets of heads to test."""
    steps: PositiveInt = 5
    """Of EAP-IG."""
    drop_bad: bool = False
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "second-opinion"
    result_type: ClassVar[type] = SecondOpinionResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> SecondOpinionResult:
        refuse_edits(model, self.name)
        require_plain_blocks(model, self.name)
        shape, total = (model.n_layers, model.n_heads), model.n_layers * model.n_heads
        if (size := self.size or max(min(_USUAL_SIZE, total // 4), 1)) >= total:
            raise InterpError(f"{self.name}.size is {size}, but {model.name} has only {total} heads to choose among.")
        pairs = make_pairs(model, prompts, needs=("answer", "contrast", "corrupt"), drop_bad=self.drop_bad)
        ranking, testing = self._split(pairs.kept)
        ranked_on, tested_on = ([prompts[pairs.kept[i].index] for i in part] for part in (ranking, testing))

        with progress_bar(2 * len(_READERS) + 1, self.name, "step") as bar:
            results = {}
            for method in _READERS:
                own = {"steps": self.steps, "verify": 0} if method == "eap" else {}
                results[method] = self._traced(method, model, ranked_on, **own)
                bar.update()
            found = {method: read(results[method], shape) for method, read in _READERS.items()}
            heads = {method: opinion.heads(size) for method, opinion in found.items()}
            sets = {**heads, POOLED: opinions.pooled(list(found.values())).heads(size)}
            tests = self._tests(model, tested_on, sets, bar)

        cautions = [
            *pairs.cautions,
            *(caution for one in (*results.values(), *tests.values()) for caution in one.cautions),
        ]
        if ranking == testing:
            cautions.append(
                "The heads are tested on the prompts that they were found on, which flatters them. Give "
                f"{_LEAST_TO_SPLIT} different prompts or more, and a `held_out` above 0."
            )
        findings = SecondOpinionFindings(
            ranked_on=ranking,
            tested_on=testing,
            dropped=pairs.dropped,
            size=size,
            scores={method: opinion.scores.tolist() for method, opinion in found.items()},
            ranks={method: opinion.ranks.tolist() for method, opinion in found.items()},
            heads=sets,
            agreement=[opinions.overlap(dict(pair), total) for pair in combinations(heads.items(), 2)],
            faithfulness=_faithfulness({method: test.found for method, test in tests.items()}),
            results={method: result.to_dict() for method, result in results.items()},
        )
        cautions = [caution for caution in dict.fromkeys(cautions) if not caution.startswith(NOISE)]
        return SecondOpinionResult.of(self, model, [pair.clean for pair in pairs.kept], findings, cautions=cautions)

    def _split(self, pairs: Sequence[Pair]) -> tuple[list[int], list[int]]:
        """The pairs to rank on, and those to test on. No text is in both, unless all are."""
        texts = [tuple(pair.clean.ids) for pair in pairs]
        if self.held_out and len(set(texts)) >= _LEAST_TO_SPLIT:
            parts = split_groups(texts, (1 - self.held_out, self.held_out), self.seed)
            if 0 < parts.mean() < 1:
                return (parts == 0).nonzero()[0].tolist(), (parts == 1).nonzero()[0].tolist()
        return list(range(len(pairs))), list(range(len(pairs)))

    def _tests(
        self, model: Model, prompts: Sequence[Prompt], sets: Mapping[str, list[str]], bar: Any
    ) -> dict[str, Result]:
        """The first set of each size gets all the random ones, which then serve the others of that size."""
        tests: dict[str, Result] = {}
        for method, heads in sets.items():
            if heads:
                first = all(test.found.size != len(heads) for test in tests.values())
                controls = self.controls if first else _FEWEST_CONTROLS
                tests[method] = self._traced("faithfulness", model, prompts, circuit=heads, controls=controls)
            bar.update()
        return tests

    def _traced(self, name: str, model: Model, prompts: Sequence[Prompt], **settings: Any) -> Result:
        analyzer = configure(find_analyzer(name), name, {"seed": self.seed, **settings})
        with warnings.catch_warnings(action="ignore", category=InterpWarning):  # its cautions become ours
            return resumable_call(analyzer.run, model, prompts, *[resumable] * can_spread(analyzer))


def _faithfulness(tests: Mapping[str, CircuitFindings]) -> dict[str, Controlled]:
    unknown = Estimate(math.nan, None, None)
    controls = {test.size: test.control.faithfulness for test in reversed(list(tests.values()))}
    return {
        method: Controlled(**vars(test.faithfulness or unknown), control=controls[test.size])
        for method, test in tests.items()
    }
