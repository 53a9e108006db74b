"""The findings of commitment, as curves and for each prompt."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.result import Result
from interp.analyzers.probes.commitment.sentence_view import PooledEffect, SentenceEffect, sentence_report
from interp.report import Block, Curve, Curves, Heatmap, Note, Table, Verdict, number, percent, with_interval
from interp.stats import Estimate, Ints

_MAPPED = 30


@dataclass(frozen=True)
class CommitmentCut:
    """How many prompts had two judged continuations or more after one share of their reasoning."""

    percent: int
    left_out: float
    prompts: int


@dataclass(frozen=True)
class ScoredCut(CommitmentCut):
    """A cut that some prompts had, with how undecided they were."""

    undecided: Estimate
    shuffled: float
    """The exact mean over all ways of dealing these outcomes among the prompts."""
    coin: float
    locked: float


@dataclass(frozen=True)
class LabelledReply:
    """The reply that a prompt's prefixes were cut from."""

    text: str
    token_ids: list[int]
    spans: dict[str, list[int]]
    label: bool | None


@dataclass(frozen=True, kw_only=True)
class CommitmentFindings:
    percentages: list[int]
    points: list[ScoredCut | CommitmentCut]
    positive: Ints
    """`[prompt, cut]`: how many continuations had the outcome, of those `judged`."""
    judged: Ints
    replies: list[LabelledReply]
    without_reasoning: int


@dataclass(frozen=True, kw_only=True)
class SentenceFindings:
    sentences: list[SentenceEffect]
    pooled: list[PooledEffect]
    replies: list[LabelledReply]


class CommitmentResult(Result[CommitmentFindings | SentenceFindings]):
    """`points` has the figures of each cut, or `sentences` those of each sentence. `to_frame()` has a row for each."""

    def records(self) -> list[dict[str, Any]]:
        if isinstance(found := self.found, SentenceFindings):
            return [one.record() for one in found.sentences]
        return [
            {
                "prompt": row,
                "percent": cut,
                "positive": int(found.positive[row, i]),
                "judged": int(found.judged[row, i]),
            }
            for row in range(len(self.prompts))
            for i, cut in enumerate(found.percentages)
        ]

    def findings(self) -> list[Block]:
        if isinstance(found := self.found, SentenceFindings):
            return sentence_report(found.sentences, found.pooled)
        points = [point for point in found.points if isinstance(point, ScoredCut)]
        x = [point.percent for point in points]
        curves = [
            Curve.of("the model", x, [point.undecided for point in points]),
            Curve("outcomes shuffled among prompts", x, [point.shuffled for point in points], control=True),
            Curve("a fair coin", x, [point.coin for point in points], control=True),
        ]
        rows = [
            {
                "kept": f"{point.percent}%",
                "prompts": point.prompts,
                "undecided": with_interval(point.undecided),
                "shuffled": number(point.shuffled),
                "coin": number(point.coin),
                "locked": f"{point.locked:.0%}",
                "left out": percent(point.left_out) if point.left_out else "0%",
            }
            for point in points
        ]
        caption = (
            "4f(1 - f), where f is the share of continuations with the outcome: 0 is decided. A prefix is locked if "
            "f is at most 0.05 or at least 0.95, which few samples overstate. Intervals resample prompts."
        )
        shares = (found.positive / np.where(found.judged, found.judged, np.nan))[:_MAPPED]
        columns = [f"{cut}%" for cut in found.percentages]
        settled = [f"{point.percent}%" for point in points if point.undecided.at_most < point.shuffled]
        reason = (
            f"From {x[0]}% to {x[-1]}% of the reasoning, how undecided the outcome is goes from "
            f"{points[0].undecided.value:.2f} to {points[-1].undecided.value:.2f}, against {points[-1].shuffled:.2f} "
            "for shuffled outcomes. Prompts are more decided than with their outcomes shuffled"
        )
        blocks: list[Block] = [
            Verdict(bool(settled), f"{reason} at {', '.join(settled) or 'no share'} of the reasoning."),
            Curves(curves, "% of the reasoning kept", "4f(1 - f)", "Commitment"),
            Table.of(rows, caption=caption),
            Heatmap(shares, range(len(shares)), columns, "prompt \\ kept", "f for each prompt", limit=1),
        ]
        if whole := found.without_reasoning:
            blocks.append(
                Note(f"{whole} of the replies had no reasoning apart from their answer, so the whole reply was cut.")
            )
        return blocks
