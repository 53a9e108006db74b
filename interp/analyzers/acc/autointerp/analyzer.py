"""The settings of a study of signals, and the steps from edges to scored descriptions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.acc.autointerp.explainers import Explainer, as_writer
from interp.analyzers.acc.autointerp.pairs import PairSamples, Sample, find_examples
from interp.analyzers.acc.autointerp.projection import project
from interp.analyzers.acc.autointerp.rules import DescriptionScore, Rule, learn_rule, score_calls, significant
from interp.analyzers.acc.autointerp.view import (
    DescribedSignal,
    ProjectedSignal,
    SearchedCorpus,
    SignalsFindings,
    SignalsResult,
)
from interp.analyzers.acc.recomputed_signals import Signal, signals_of
from interp.analyzers.acc.source_circuits import chosen_edges, circuits_for
from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.windows import Corpus
from interp.engine import Model, Prompt
from interp.errors import InterpError, first_line
from interp.progress import progress_bar


@checked
@dataclass(frozen=True, kw_only=True)
class Signals:
    """What a circuit's signals respond to: top token pairs in a corpus, a vocabulary projection and a description."""

    corpus: Any = None
    """A file, a table or a list of texts. Without one there is only the projection."""
    circuit: Any = None
    """A result of acc, its file, one circuit, or an `ACC` to trace with; by default the prompts are traced."""
    top: PositiveInt | None = 8
    """How many edges of each circuit: those that lead most strongly to the output. None: all."""
    edges: int | list[int] | None = None
    """The edges to study, instead of the `top` ones."""
    explainer: Any = None
    """A chat model, its name, or a function from a request to a reply. By default a rule is learnt instead."""
    judge: Any = None
    """The same, to apply descriptions to unseen examples; by default the explainer."""
    examples: Annotated[int, Field(ge=2)] = 20
    """Top pairs, and as many random ones, to describe from; and as many again to score on."""
    window: Annotated[int, Field(ge=3)] = 32
    """The corpus is cut into windows of so many tokens."""
    corpus_tokens: PositiveInt | None = 32768
    """Stop reading the corpus after this many tokens."""
    sink: bool = False
    """Let a window's first token be the source for every signal, and not only for those traced to a first token."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "signals"
    result_type: ClassVar[type] = SignalsResult

    def __post_init__(self) -> None:
        if self.corpus is None and not (self.explainer is self.judge is None):
            raise InterpError("signals.explainer and judge need a corpus.")

    def run(self, model: Model, prompts: Sequence[Prompt]) -> SignalsResult:
        refuse_edits(model, self.name)
        tokenized = model.tokenize(prompts)
        explainer = None if self.explainer is None else as_writer(self.explainer, "explainer")
        judge = explainer if self.judge is None else as_writer(self.judge, "judge")
        width = min(self.window, model.vocabulary.context or self.window)
        corpus = None if self.corpus is None else Corpus(model, self.corpus, width, self.corpus_tokens)
        windows = [] if corpus is None else [window for batch in corpus.batches() for window in batch]

        circuits, random = circuits_for(model, tokenized, self.circuit), np.random.default_rng(self.seed)
        signals, projected = [], []
        for index, circuit in enumerate(circuits):
            edges = chosen_edges(circuit, self.edges, self.top, len(circuits))
            for edge, signal in signals_of(model, circuit, edges).items():
                signals.append(signal)
                projected.append(ProjectedSignal(index, edge, project(model, signal, random)))
        if corpus is None or not signals:
            return SignalsResult.of(self, model, tokenized, SignalsFindings(circuits, projected, None))
        examples = find_examples(model, signals, windows, self.examples, self.sink, self.seed)
        described, cautions = self._describe(projected, signals, examples, explainer, judge)
        searched = SearchedCorpus(corpus.rows, corpus.tokens, corpus.complete, width)
        return SignalsResult.of(
            self, model, tokenized, SignalsFindings(circuits, described, searched), cautions=cautions
        )

    def _describe(
        self,
        projected: list[ProjectedSignal],
        signals: list[Signal],
        examples: list[PairSamples],
        explainer: Explainer | None,
        judge: Explainer | None,
    ) -> tuple[list[DescribedSignal], list[str]]:
        """Each signal with its scored description, and any cautions."""
        count, cautions, unread = len(signals), [], 0
        descriptions: list[Rule | str | None] = [None] * count
        scores: list[DescriptionScore | None] = [None] * count
        controls = scores.copy()
        try:
            with progress_bar(2 * count, "describe", "step") as bar:
                for index, found in enumerate(examples):
                    descriptions[index] = explainer.describe(found.shown.top) if explainer else learn_rule(found.shown)
                    bar.update()
                for index, found in enumerate(examples):
                    other = _other(index, signals, descriptions)
                    for table, description in ((scores, descriptions[index]), (controls, other)):
                        if description:
                            top, random = self._calls(description, found.held_out, judge)
                            table[index], unread = score_calls(top, random), unread + [*top, *random].count(None)
                    bar.update()
        except Exception as error:  # the user's function may call a service, and the search of the corpus was long
            if explainer is judge is None:
                raise
            cautions.append(f"Describing stopped early, and the examples are kept: {first_line(error)}")
        scores, controls = (
            [
                replace(one, significant=passed) if one else None
                for one, passed in zip(own, significant(own), strict=True)
            ]
            for own in (scores, controls)
        )
        described = [
            DescribedSignal(
                **vars(one), **vars(found), description=str(text) if text else None, score=own, control=other
            )
            for one, found, text, own, other in zip(projected, examples, descriptions, scores, controls, strict=True)
        ]
        if unread:
            cautions.append(
                f"{unread} of the judge's replies began with neither yes nor no, and were left out. A description for "
                "which most were has no score."
            )
        if (count := len(examples[0].shown.top)) < self.examples:
            cautions.append(f"The corpus is short: each sample has {count} examples, not {self.examples}.")
        return described, cautions

    def _calls(self, description: Rule | str, sample: Sample, judge: Explainer | None) -> list[list[bool | None]]:
        """Whether each top pair fits, and each random one."""
        examples = [*sample.top, *sample.random]
        order = np.random.default_rng(self.seed).permutation(len(examples))  # so that its place gives nothing away
        shuffled = [examples[index] for index in order]
        calls: Sequence[bool | None]
        if judge is None:
            assert isinstance(description, Rule)
            calls = [*map(description, shuffled)]
        else:
            calls = judge.judge(str(description), shuffled)
        calls = [calls[index] for index in order.argsort()]
        return [list(calls[: len(sample.top)]), list(calls[len(sample.top) :])]


def _other(index: int, signals: list[Signal], descriptions: list[Rule | str | None]) -> Rule | str | None:
    """The control: the next description of a signal that another head reads."""
    heads = [(signal.qk_circuit.layer, signal.qk_circuit.head) for signal in signals]
    later = [*range(index + 1, len(signals)), *range(index)]
    return next((descriptions[i] for i in later if descriptions[i] and heads[i] != heads[index]), None)
