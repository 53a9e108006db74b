"""The share that a hypothesis recovers, beside its control, and the prompts that it explains worst."""

from typing import Any

import numpy as np

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.report import Block, Curve, Curves, Table, Verdict, join_tokens, number, with_interval
from interp.stats import clears

_WORST = 5
_LABELS = {
    "clean": "unscrubbed",
    "scrubbed": "hypothesis",
    "control": "control: random donors",
    "random": "a random prompt",
}


class ScrubbingResult(Result):
    """`recovered["scrubbed"]` is (scrubbed - random) / (clean - random), a ratio of means; None without a gap.

    `values[run][prompt]` and `absolute_changes[run][prompt]` are means over the draws.
    """

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index}
            | {run: values[index] for run, values in self["values"].items()}
            | {f"{run}_absolute_change": changes[index] for run, changes in self["absolute_changes"].items()}
            for index in range(len(self.prompts))
        ]

    def findings(self) -> list[Block]:
        shares = {run: with_interval(share, ".0%") for run, share in (self["recovered"] or {}).items()}
        blocks: list[Block] = [self._runs(shares), self._claims(), self._changes(), self._worst()]
        if not shares:
            return [Verdict(None, "The prompts score as random donors do, so there is no share to recover."), *blocks]
        verdict = (
            f"The hypothesis recovers {shares['scrubbed']} of the {self._metric}; with random donors the same tree "
            f"recovers {shares['control']}. Passing does not prove a hypothesis."
        )
        ours, control = self["recovered"]["scrubbed"], self["recovered"]["control"]
        return [Verdict(ours["low"] is not None and clears(ours, control), verdict), *blocks]

    @property
    def _metric(self) -> str:
        return metric_label(self.settings["metric"])

    def _runs(self, shares: dict[str, str]) -> Table:
        changes = self["mean_absolute_changes"]
        rows = [
            [
                label,
                with_interval(self["means"][run], ".3f"),
                with_interval(changes.get(run), ".3f"),
                shares.get(run, "-"),
            ]
            for run, label in _LABELS.items()
        ]
        caption = (
            f"{len(self.prompts)} prompts, {self.settings['draws']} draws; 95% intervals over prompts. Errors of "
            "opposite sign cancel in the mean, but not in the absolute change from each prompt's own value."
        )
        return Table(["run", self._metric, "absolute change", "recovered"], rows, caption=caption)

    def _claims(self) -> Table:
        rows = [
            [
                f"{'· ' * claim['depth']}{claim['site']}" + (f" into {claim['into']}" if claim["into"] else ""),
                "all" if claim["at"] is None else str(claim["at"]),
                claim["agree"],
                str(claim["fewest_donors"]),
                f"{claim['median_donors']:g}",
            ]
            for claim in self["claims"]
        ]
        nested = any(claim["depth"] for claim in self["claims"])
        caption = "A dot marks a parent of the claim above it. " if nested else ""
        if self["layouts"] > 1:
            caption += f"All donors, random ones too, stay within {self['layouts']} groups of prompts that line up."
        return Table(["claim", "at", "donors agree on", "fewest donors", "median"], rows, "Hypothesis", caption.strip())

    def _changes(self) -> Curves:
        ranks = list(range(1, len(self.prompts) + 1))
        curves = [
            Curve(_LABELS[run], ranks, np.sort(self["absolute_changes"][run]).tolist(), control=run == "control")
            for run in ("scrubbed", "control")
        ]
        return Curves(curves, "prompts, in order of change", "absolute change", "Change in each prompt")

    def _worst(self) -> Table:
        columns = [self["values"]["clean"], self["values"]["scrubbed"], self["absolute_changes"]["scrubbed"]]
        rows = [
            [str(index), join_tokens(self.prompts[index]["tokens"])[-80:], *(number(c[index], ".3f") for c in columns)]
            for index in np.argsort(columns[-1])[::-1][:_WORST]
        ]
        return Table(["prompt", "text", "unscrubbed", "scrubbed", "absolute change"], rows, "Explained worst")
