"""The settings of a study of signals, and the steps from edges to scored descriptions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.acc.autointerp.explainers import Explainer, as_writer
from interp.analyzers.acc.autointerp.pairs import PairSamples, Sample, find_examples
from interp.analyzers.acc.autointerp.projection import project
from interp.analyzers.acc.autointerp.rules import Rule, learn_rule, score_calls, significant
from interp.analyzers.acc.autointerp.view import SignalsResult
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
        signals, records = [], []
        for index, circuit in enumerate(circuits):
            edges = chosen_edges(circuit, self.edges, self.top, len(circuits))
            for edge, signal in signals_of(model, circuit, edges).items():
                signals.append(signal)
                records.append({"prompt": index, "edge": edge, "vocabulary": project(model, signal, random)})
        read, cautions = None, []
        if corpus is not None and signals:
            examples = find_examples(model, signals, windows, self.examples, self.sink, self.seed)
            for record, found in zip(records, examples, strict=True):
                record |= {**vars(found), "description": None, "score": None, "control": None}
            cautions = self._describe(records, signals, examples, explainer, judge)
            read = {key: getattr(corpus, key) for key in ("rows", "tokens", "complete")} | {"window": width}
        return SignalsResult.of(
            self, model, tokenized, cautions=cautions, signals=records, corpus=read, circuits=circuits
        )

    def _describe(
        self,
        records: list[dict[str, Any]],
        signals: list[Signal],
        examples: list[PairSamples],
        explainer: Explainer | None,
        judge: Explainer | None,
    ) -> list[str]:
        """Fills in the records, and returns cautions."""
        cautions, descriptions, unread = [], [], 0
        try:
            with progress_bar(2 * len(records), "describe", "step") as bar:
                for record, found in zip(records, examples, strict=True):
                    description = learn_rule(found.shown) if explainer is None else explainer.describe(found.shown.top)
                    descriptions.append(description)
                    record["description"] = description and str(description)
                    bar.update()
                for index, (record, found) in enumerate(zip(records, examples, strict=True)):
                    other = _other(index, signals, descriptions)
                    for key, description in (("score", descriptions[index]), ("control", other)):
                        if description:
                            top, random = self._calls(description, found.held_out, judge)
                            record[key], unread = score_calls(top, random), unread + [*top, *random].count(None)
                    bar.update()
        except Exception as error:  # the user's function may call a service, and the search of the corpus was long
            if explainer is judge is None:
                raise
            cautions.append(f"Describing stopped early, and the examples are kept: {first_line(error)}")
        for key in ("score", "control"):
            for record, passed in zip(records, significant([record[key] for record in records]), strict=True):
                record[key] = record[key] and record[key] | {"significant": passed}
        if unread:
            cautions.append(
                f"{unread} of the judge's replies began with neither yes nor no, and were left out. A description for "
                "which most were has no score."
            )
        if (count := len(examples[0].shown.top)) < self.examples:
            cautions.append(f"The corpus is short: each sample has {count} examples, not {self.examples}.")
        return cautions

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
