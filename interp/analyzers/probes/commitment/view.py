"""Commitment as curves, and for each prompt."""

from typing import Any

from interp.analyzers import Result
from interp.analyzers.probes.evaluation.tables import estimates_curve
from interp.report import Block, Curve, Curves, Heatmap, Note, Table, Verdict, number, percent, with_interval
from interp.stats import end_of

_MAPPED = 30


class CommitmentResult(Result):
    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": prompt,
                "percent": cut,
                "positive": self["positive"][prompt][i],
                "judged": self["judged"][prompt][i],
            }
            for prompt in range(len(self.prompts))
            for i, cut in enumerate(self["percentages"])
        ]

    def findings(self) -> list[Block]:
        points = [point for point in self["points"] if point["prompts"]]
        x = [point["percent"] for point in points]
        curves = [
            estimates_curve("the model", x, [point["undecided"] for point in points]),
            Curve("outcomes shuffled among prompts", x, [point["shuffled"] for point in points], control=True),
            Curve("a fair coin", x, [point["coin"] for point in points], control=True),
        ]
        rows = [
            [
                f"{point['percent']}%",
                str(point["prompts"]),
                with_interval(point["undecided"]),
                *(number(point[key]) for key in ("shuffled", "coin")),
                f"{point['locked']:.0%}",
                percent(point["left_out"]) if point["left_out"] else "0%",
            ]
            for point in points
        ]
        caption = (
            "4f(1 - f), where f is the share of continuations with the outcome: 0 is decided. A prefix is locked if "
            "f is at most 0.05 or at least 0.95, which few samples overstate. Intervals resample prompts."
        )
        shares = [
            [None if judged == 0 else positive / judged for positive, judged in zip(*counts, strict=True)]
            for counts in zip(self["positive"][:_MAPPED], self["judged"], strict=False)
        ]
        columns = [f"{cut}%" for cut in self["percentages"]]
        settled = [f"{p['percent']}%" for p in points if end_of(p["undecided"], "high") < p["shuffled"]]
        reason = "Prompts are more decided than with their outcomes shuffled"
        blocks: list[Block] = [
            Verdict(bool(settled), f"{reason} at {', '.join(settled) or 'no share'} of the reasoning."),
            Curves(curves, "% of the reasoning kept", "4f(1 - f)", "Commitment"),
            Table(["kept", "prompts", "undecided", "shuffled", "coin", "locked", "left out"], rows, caption=caption),
            Heatmap(
                shares, [str(i) for i in range(len(shares))], columns, "prompt \\ kept", "f for each prompt", limit=1
            ),
        ]
        if whole := self["without_reasoning"]:
            blocks.append(
                Note(f"{whole} of the replies had no reasoning apart from their answer, so the whole reply was cut.")
            )
        return blocks
