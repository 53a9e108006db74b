"""`commitment`: how early in its reasoning a model's outcome is settled (Ri, Panigrahi and Arora, arXiv 2606.25013)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.functions import Function, find_function
from interp.analyzers.base.settings import checked
from interp.analyzers.probes.commitment.resampling import Prefix, Resampler
from interp.analyzers.probes.commitment.sentences import SentenceStudy
from interp.analyzers.probes.commitment.view import (
    CommitmentCut,
    CommitmentFindings,
    CommitmentResult,
    LabelledReply,
    ScoredCut,
    SentenceFindings,
)
from interp.analyzers.probes.data.examples import Example, Reply, verdict
from interp.analyzers.probes.data.transcripts import Transcriber, answer_pattern, has_reply
from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.stats import estimate_mean

Several = Annotated[int, Field(ge=2)]


def undecided(positive: NDArray[np.int64], judged: NDArray[np.int64], unbiased: bool) -> NDArray[np.float64]:
    """`4 f (1 - f)`. Of N tosses of a fair coin its mean is (N - 1) / N, or 1 in the `unbiased` form."""
    return 4 * positive * (judged - positive) / (judged * (judged - 1 if unbiased else judged))


@checked
@dataclass(frozen=True, kw_only=True)
class Commitment:
    """Resampling: when a reply's outcome is settled, which sentences decide it, and what adding or cutting one does."""

    label: Function | None = None
    """From a `Reply` to True, False, or None to leave it out. By default, whether it states the prompt's `answer`."""
    percentages: tuple[Annotated[int, Field(ge=0, le=100)], ...] = (0, 20, 40, 60, 80, 100)
    """Of the reasoning, to keep."""
    by: Literal["share", "sentence"] = "share"
    """Cut the reasoning at those percentages, or after every sentence."""
    inject: Annotated[str, Field(min_length=1)] | None = None
    """A sentence to put into each reply, which is then resampled with and without it."""
    inject_at: int = 0
    """After how many sentences; -1 is after the last."""
    remove: Annotated[str, Field(min_length=1)] | None = None
    """A regular expression. Each sentence that it is found in is taken out in turn."""
    samples: Several | None = None
    """Continuations from each cut: by default 8, or 32 for sentences."""
    first_samples: Several = 32
    """At a cut of 0%."""
    unbiased: bool = False
    """Score a fair coin as 1, instead of (N - 1) / N."""
    max_new_tokens: PositiveInt = 256
    """For a whole reply, the kept prefix included."""
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    think_tags: tuple[str, str] | None = None
    answer_marker: str | None = None
    answer_from: Function | None = None
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "commitment"
    result_type: ClassVar[type] = CommitmentResult

    def __post_init__(self) -> None:
        answer_pattern(self.answer_marker, self.answer_from)
        try:
            re.compile(self.remove or "")
        except re.error as error:
            raise InterpError(f"`remove` is a regular expression, and {self.remove!r} is not: {error}.") from None
        if not self.percentages:
            raise InterpError("`percentages` is empty. Give some, such as 0,50,100.")

    def run(self, model: Model, prompts: Sequence[Prompt]) -> CommitmentResult:
        by_sentence = bool(self.by == "sentence" or self.inject or self.remove)
        if self.samples is None:
            return replace(self, samples=32 if by_sentence else 8).run(model, prompts)
        tokenized = model.tokenize(prompts)
        if self.label is None and not all(_answers(prompt.prompt.answer) for prompt in tokenized):
            raise InterpError(
                "commitment needs an outcome: give each prompt an `answer` as text, or set `label` to a function."
            )
        outcome = _states_answer if self.label is None else find_function(self.label, "label")
        reader = Transcriber(model, self.think_tags, self.answer_marker, self.answer_from)
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        resampler = Resampler(model, reader, outcome, self.max_new_tokens, sampling)
        rows = [{"text": p.prompt.text, "answer": p.prompt.answer, "contrast": p.prompt.contrast} for p in tokenized]
        traces = [reader.given(prompt, index, row=rows[index]) for index, prompt in enumerate(tokenized)]
        for trace in resampler.continued([Prefix(t, t.ids) for t in traces if not has_reply(t.spans)], self.seed):
            traces[trace.index] = trace
        replies = [LabelledReply(t.reply.text, t.ids, t.spans.to_dict(), verdict(outcome, "label", t)) for t in traces]
        if not by_sentence:
            return CommitmentResult.of(self, model, tokenized, self._by_share(resampler, traces, replies, self.samples))
        study = SentenceStudy(resampler, self.by == "sentence", self.inject, self.inject_at, self.remove)
        sentences, pooled = study.run(traces, self.samples, self.seed)
        findings = SentenceFindings(sentences=sentences, pooled=pooled, replies=replies)
        return CommitmentResult.of(self, model, tokenized, findings)

    def _by_share(
        self, resampler: Resampler, traces: list[Example], replies: list[LabelledReply], samples: int
    ) -> CommitmentFindings:
        cuts = {cut: samples if cut else self.first_samples for cut in sorted(self.percentages)}
        counts = [
            resampler.counts([Prefix(t, t.ids[: _kept(t, cut)]) for t in traces], count, self.seed + 1 + column)
            for column, (cut, count) in enumerate(cuts.items())
        ]
        positive, judged = np.transpose(counts, (1, 2, 0))
        resampler.require_judged(judged)
        return CommitmentFindings(
            percentages=list(cuts),
            points=[self._point(cut, cuts[cut], *own) for cut, own in zip(cuts, counts, strict=True)],
            positive=positive,
            judged=judged,
            replies=replies,
            without_reasoning=sum(not trace.spans.reasoning for trace in traces),
        )

    def _point(self, cut: int, samples: int, positive: NDArray[np.int64], judged: NDArray[np.int64]) -> CommitmentCut:
        point = CommitmentCut(cut, 1 - judged.mean() / samples, int((judged > 1).sum()))
        positive, judged = positive[judged > 1], judged[judged > 1]
        if not len(judged):
            return point
        coin = 1.0 if self.unbiased else float(np.mean((judged - 1) / judged))
        return ScoredCut(
            **vars(point),
            undecided=estimate_mean(undecided(positive, judged, self.unbiased), seed=self.seed),
            shuffled=coin * float(undecided(positive.sum(), judged.sum(), unbiased=True)),
            coin=coin,
            locked=float(np.mean(20 * np.minimum(positive, judged - positive) <= judged)),
        )


def _kept(trace: Example, cut: int) -> int:
    span = trace.spans.reasoning or trace.spans.answer
    return span.start + len(span) * cut // 100 if cut else len(trace.spans.prompt)


def _answers(given: Any) -> list[str]:
    """Empty unless they are all text: a whole number is a token id, and would be looked for as digits."""
    options = list(given) if isinstance(given, list | tuple) else [given]
    return [option.strip() for option in options] if all(isinstance(option, str) for option in options) else []


def _states_answer(reply: Reply) -> bool | None:
    """As a whole word or number, in any case. A reply that was cut off before stating it is left out."""
    options = map(re.escape, _answers(reply.row["answer"]))
    stated = (
        re.search(rf"(?<!\w)(?<!\d[.,])(?:{'|'.join(options)})(?!\w|[.,]\d)", reply.answer, re.IGNORECASE) is not None
    )
    return stated if stated or reply.finished else None
