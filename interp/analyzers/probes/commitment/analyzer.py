"""`commitment`: how early in its reasoning a model's outcome is settled (Ri, Panigrahi and Arora, arXiv 2606.25013)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.base.settings import checked
from interp.analyzers.probes.commitment.view import (
    CommitmentCut,
    CommitmentFindings,
    CommitmentResult,
    LabelledReply,
    ScoredCut,
)
from interp.analyzers.probes.data.examples import Example, Reply
from interp.analyzers.probes.data.functions import Function, find_function, verdict
from interp.analyzers.probes.data.transcripts import Transcriber, answer_pattern, has_reply
from interp.engine import Model, OneDNNMatmul, Prompt
from interp.errors import InterpError
from interp.stats import estimate_mean

Several = Annotated[int, Field(ge=2)]


def undecided(positive: NDArray[np.int64], judged: NDArray[np.int64], unbiased: bool) -> NDArray[np.float64]:
    """`4 f (1 - f)`. Of N tosses of a fair coin its mean is (N - 1) / N, or 1 in the `unbiased` form."""
    return 4 * positive * (judged - positive) / (judged * (judged - 1 if unbiased else judged))


@checked
@dataclass(frozen=True, kw_only=True)
class Commitment:
    """How settled the outcome is after each share of the reasoning, from resampled continuations."""

    label: Function | None = None
    """From a `Reply` to True, False, or None to leave it out. By default, whether it states the prompt's `answer`."""
    percentages: tuple[Annotated[int, Field(ge=0, le=100)], ...] = (0, 20, 40, 60, 80, 100)
    """Of the reasoning, to keep."""
    samples: Several = 8
    first_samples: Several = 32
    """At a cut of 0."""
    unbiased: bool = False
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
        if not self.percentages:
            raise InterpError("`percentages` is empty. Give some, such as 0,50,100.")

    def run(self, model: Model, prompts: Sequence[Prompt]) -> CommitmentResult:
        tokenized = model.tokenize(prompts)
        if self.label is None and not all(_answers(prompt.prompt.answer) for prompt in tokenized):
            raise InterpError(
                "commitment needs an outcome: give each prompt an `answer` as text, or set `label` to a function."
            )
        outcome = _states_answer if self.label is None else find_function(self.label, "label")
        reader = Transcriber(model, self.think_tags, self.answer_marker, self.answer_from)
        rows = [{"text": p.prompt.text, "answer": p.prompt.answer, "contrast": p.prompt.contrast} for p in tokenized]
        traces = [reader.given(prompt, index, row=rows[index]) for index, prompt in enumerate(tokenized)]
        bare = [(trace, len(trace.ids)) for trace in traces if not has_reply(trace.spans)]
        for trace in self._continued(model, reader, bare, self.seed):
            traces[trace.index] = trace
        own = [verdict(outcome, "label", trace) for trace in traces]

        cuts = sorted(set(self.percentages))
        positive, judged = np.zeros((2, len(traces), len(cuts)), dtype=np.int64)
        for column, cut in enumerate(cuts):
            prefixes = [(trace, _kept(trace, cut)) for trace in traces for _ in range(self._samples(cut))]
            for continuation in self._continued(model, reader, prefixes, self.seed + 1 + column):
                found = verdict(outcome, "label", continuation)
                positive[continuation.index, column] += found is True
                judged[continuation.index, column] += found is not None
        if judged.max() < 2:
            raise InterpError(
                "`label` left out nearly every continuation. If they were cut off, raise `max_new_tokens` from "
                f"{self.max_new_tokens}."
            )
        findings = CommitmentFindings(
            percentages=cuts,
            points=[self._point(cut, positive[:, column], judged[:, column]) for column, cut in enumerate(cuts)],
            positive=positive,
            judged=judged,
            replies=[
                LabelledReply(trace.reply.text, trace.ids, trace.spans.to_dict(), found)
                for trace, found in zip(traces, own, strict=True)
            ],
            without_reasoning=sum(not trace.spans.reasoning for trace in traces),
        )
        return CommitmentResult.of(self, model, tokenized, findings)

    def _samples(self, cut: int) -> int:
        return self.samples if cut else self.first_samples

    def _continued(
        self, model: Model, reader: Transcriber, prefixes: Sequence[tuple[Example, int]], seed: int
    ) -> list[Example]:
        """Each example's first tokens, continued within what is left of the reply's budget."""
        if not prefixes:
            return []
        budgets = [self.max_new_tokens - (end - len(trace.spans.prompt)) for trace, end in prefixes]
        with OneDNNMatmul(model.device):
            out = generate_in_steps(
                model,
                [trace.tokenized(end) for trace, end in prefixes],
                max_new_tokens=max(*budgets, 1),
                temperature=self.temperature,
                top_p=self.top_p,
                seed=seed,
            )
        return [
            reader.example(
                [*trace.ids[:end], *ids[: max(budget, 1)]],
                len(trace.spans.prompt),
                trace.reply.prompt,
                trace.index,
                row=trace.reply.row,
                finished=stopped and len(ids) <= max(budget, 1),
            )
            for (trace, end), budget, (ids, stopped) in zip(prefixes, budgets, out, strict=True)
        ]

    def _point(self, cut: int, positive: NDArray[np.int64], judged: NDArray[np.int64]) -> CommitmentCut:
        point = CommitmentCut(cut, 1 - judged.mean() / self._samples(cut), int((judged > 1).sum()))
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
