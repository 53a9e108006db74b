"""Each signal's description with its score, its tokens, and its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from interp.analyzers.acc.autointerp.explainers import marked
from interp.analyzers.acc.autointerp.pairs import Sample, TokenPair
from interp.analyzers.acc.autointerp.projection import RaisedTokens, VocabularyProjection
from interp.analyzers.acc.autointerp.rules import DescriptionScore
from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.traced import Details
from interp.analyzers.acc.view import CircuitsFindings, CircuitsResult
from interp.errors import counted
from interp.report import Block, Fold, Note, ShadedRow, ShadedTokens, Table, Verdict, number, quoted

_LISTED, _EXAMPLES, _TOKENS, _CONTEXT = 40, 8, 5, 4


@dataclass(frozen=True)
class ProjectedSignal:
    """An edge's signal, read through the unembedding."""

    prompt: int
    edge: int
    vocabulary: VocabularyProjection


@dataclass(frozen=True)
class DescribedSignal(ProjectedSignal):
    """The same with its examples in a corpus, and their description."""

    shown: Sample
    held_out: Sample
    description: str | None
    score: DescriptionScore | None
    control: DescriptionScore | None
    """That of another head's description, on the same pairs."""


@dataclass(frozen=True)
class SearchedCorpus:
    """How much of a corpus was searched, in windows of what length."""

    rows: int
    tokens: int
    complete: bool
    window: int


@dataclass(frozen=True)
class SignalsFindings(CircuitsFindings):
    signals: Sequence[DescribedSignal | ProjectedSignal]
    corpus: SearchedCorpus | None

    @property
    def described(self) -> list[DescribedSignal]:
        return [signal for signal in self.signals if isinstance(signal, DescribedSignal)]


class SignalsResult(CircuitsResult[SignalsFindings]):
    """Each of `signals` has its `vocabulary`; and with a corpus, `shown`, `held_out`, `description` and `score`."""

    def records(self) -> list[dict[str, Any]]:
        rows = []
        for signal in self.found.signals:
            described = signal if isinstance(signal, DescribedSignal) else None
            score, control = (described.score, described.control) if described else (None, None)
            rows.append(
                {"prompt": signal.prompt, "edge": signal.edge, "description": described and described.description}
                | {key: getattr(score, key, None) for key in ("accuracy", "precision", "recall", "p", "significant")}
                | {"control_accuracy": control and control.accuracy, "tokens": signal.vocabulary.signal.tokens}
            )
        return rows

    def findings(self) -> list[Block]:
        if not self.found.signals:
            return self._no_signal("study")
        if self.found.corpus is None:
            hint = Note("Give a `corpus` for each signal's top pairs of tokens, and a description.")
            return [self._projection_verdict().showing(table := self._vocabulary()), table, hint, *self._explorer()]
        folds = [Fold(" ".join(self._name(signal)), _examples(signal)) for signal in self.found.described[:_LISTED]]
        verdict = self._verdict(self.found.corpus).showing(table := self._descriptions())
        return [verdict, table, self._vocabulary(), *self._explorer(), *folds]

    def _projection_verdict(self) -> Verdict:
        projections = [signal.vocabulary for signal in self.found.signals]
        higher, count = sum(one.signal.deviations[0] > one.control for one in projections), len(projections)
        reason = (
            f"The top token of {higher} of {counted(count, 'signal')} stands out more than those of random signals do."
        )
        return Verdict(2 * higher > count, reason)

    def _name(self, signal: ProjectedSignal) -> list[str]:
        circuit = self.circuit(signal.prompt)
        edge = circuit.graph.edges[signal.edge]
        prompt = f"prompt {signal.prompt}, " if len(self.prompts) > 1 else ""
        return [
            f"{prompt}edge {signal.edge}: {circuit.node_name(edge.upstream)}",
            f"into {SIDE_NAMES[edge.side]} of {circuit.node_name(edge.downstream)}",
        ]

    def _verdict(self, corpus: SearchedCorpus) -> Verdict:
        """Whether some description is significant, and they do better than other heads' do."""
        signals = self.found.described
        scores, controls = [one.score for one in signals if one.score], [one.control for one in signals if one.control]
        text = (
            f"Of {counted(len(signals), 'signal')} sought in {'' if corpus.complete else 'the first '}"
            f"{corpus.tokens:,} tokens, {sum(signal.description is not None for signal in signals)} got a description."
        )
        for own, subject in ((scores, "On unseen examples these"), (controls, "Those of other heads' signals")):
            if own:
                text += (
                    f" {subject} have a mean accuracy of {fmean(score.accuracy for score in own):.2f}, with "
                    f"{sum(score.significant for score in own)} significant."
                )
        text += f" The first {_LISTED} are listed." if len(signals) > _LISTED else ""
        if not scores:
            return Verdict(None, text)
        bar = fmean(control.accuracy for control in controls) if controls else 0.5
        ours, rival = fmean(one.accuracy for one in scores), "those of other heads' signals" if controls else "chance"
        verdict = Verdict(any(one.significant for one in scores) and ours > bar, text)
        return verdict.comparing("Accuracy on unseen examples", {"the signals' descriptions": ours}, {rival: bar})

    def _descriptions(self) -> Table:
        signals = self.found.described[:_LISTED]
        rows = [
            {
                "edge": self._name(signal),
                "description": signal.description or "(none)",
                "accuracy": _accuracy(signal.score),
                "control": _accuracy(signal.control),
                "significant": "-" if signal.score is None else "yes" if signal.score.significant else "no",
            }
            for signal in signals
        ]
        count = len(signals[0].held_out.top)
        caption = (
            f"Accuracy: on {count} top and {count} random pairs from the half of the corpus that the description did "
            "not come from; chance is 0.5. Control: that of another head's description, on the same pairs. "
            "Significant: by Fisher's exact test, at a false discovery rate of 5%."
        )
        return Table.of(rows, "Descriptions", caption)

    def _vocabulary(self) -> Table:
        rows = []
        for signal in self.found.signals[:_LISTED]:
            found = signal.vocabulary
            raised = [
                f"{role}: {_listed(own)}{' (no higher than random)' * (own.deviations[0] <= found.control)}"
                for role, own in (("signal", found.signal), ("partner", found.partner))
            ]
            top = [number(own.deviations[0], ".1f") for own in (found.signal, found.partner)]
            rows.append([self._name(signal), raised, top, number(found.control, ".1f")])
        caption = (
            "The partner is what the signal matches on the other side. Top: how many standard deviations the first "
            "token stands above the vocabulary. Where random signals reach as many, the tokens may mean nothing."
        )
        return Table(["edge", "tokens raised", "top", "random"], rows, "Through the unembedding", caption)

    def _details(self, prompt: int) -> Details:
        return {signal.edge: _facts(signal) for signal in self.found.signals if signal.prompt == prompt}


def _facts(signal: ProjectedSignal) -> list[tuple[str, str]]:
    facts, found = [], signal.vocabulary
    if isinstance(signal, DescribedSignal):
        scores = f"accuracy {_accuracy(signal.score)}, control {_accuracy(signal.control)}"
        facts += [("fires when", f"{signal.description} ({scores})")] if signal.description else []
        facts += [("pair", _brief(example)) for example in signal.shown.top[:2]]
    top, random = number(found.signal.deviations[0], ".1f"), number(found.control, ".1f")
    return [*facts, ("raises", f"{_listed(found.signal)} ({top} sd, random {random})")]


def _listed(raised: RaisedTokens) -> str:
    return " ".join(map(quoted, raised.tokens[:_TOKENS]))


def _accuracy(score: DescriptionScore | None) -> str:
    return number(score.accuracy if score else None)


def _brief(example: TokenPair) -> str:
    """With the tokens far from both ends left out."""
    near = [any(0 <= end - i < _CONTEXT for end in (example.src, example.dest)) for i in range(len(example.tokens))]
    tokens = [token if near[i] else " …" * near[i + 1] for i, token in enumerate(example.tokens)]
    return marked(replace(example, tokens=tokens))


def _examples(signal: DescribedSignal) -> list[Block]:
    def rows(examples: list[TokenPair]) -> list[ShadedRow]:
        return [
            ShadedRow(e.tokens, [0.5 if i == e.dest else None for i in range(len(e.tokens))], number(e.score), e.src)
            for e in examples
        ]

    caption = "Each line gives the pair's score. The destination is shaded, and the source underlined."
    shown, held_out = signal.shown, signal.held_out
    return [
        ShadedTokens(rows(shown.top[:_EXAMPLES]), "Top pairs that were described", caption, limit=1),
        ShadedTokens(rows(held_out.top[:_EXAMPLES]), "Top pairs of the other half", limit=1),
        ShadedTokens(rows(held_out.random[: _EXAMPLES // 2]), "Random pairs", limit=1),
    ]
