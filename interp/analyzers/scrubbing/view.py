"""The share that a hypothesis recovers, beside its control, and the prompts that it explains worst."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.report import Block, Curve, Curves, Table, Verdict, join_tokens, number, with_interval
from interp.stats import Estimate

_WORST = 5
_LABELS = {
    "clean": "unscrubbed",
    "scrubbed": "hypothesis",
    "control": "control: random donors",
    "random": "a random prompt",
}


@dataclass(frozen=True)
class ClaimSummary:
    """A claim of the tree, with how freely its donors were drawn."""

    depth: int
    site: str
    at: Any
    into: str | None
    agree: str
    fewest_donors: int
    median_donors: float


@dataclass(frozen=True, kw_only=True)
class ScrubbingFindings:
    """The dicts are by run: `clean`, `scrubbed`, `control` and `random`, or those of them that the figure has."""

    recovered: dict[str, Estimate] | None
    means: dict[str, Estimate]
    mean_absolute_changes: dict[str, Estimate]
    values: dict[str, list[float]]
    absolute_changes: dict[str, list[float]]
    claims: list[ClaimSummary]
    """Depth first."""
    layouts: int
    """How many groups of prompts line up."""


class ScrubbingResult(Result[ScrubbingFindings]):
    """`recovered["scrubbed"]` is (scrubbed - random) / (clean - random), a ratio of means; None without a gap.

    `values[run][prompt]` and `absolute_changes[run][prompt]` are means over the draws.
    """

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index}
            | {run: values[index] for run, values in self.found.values.items()}
            | {f"{run}_absolute_change": changes[index] for run, changes in self.found.absolute_changes.items()}
            for index in range(len(self.prompts))
        ]

    def findings(self) -> list[Block]:
        shares = {run: with_interval(share, ".0%") for run, share in (self.found.recovered or {}).items()}
        blocks: list[Block] = [self._runs(shares), self._claims(), self._changes(), self._worst()]
        if not (recovered := self.found.recovered):
            return [Verdict(None, "The prompts score as random donors do, so there is no share to recover."), *blocks]
        ours, control = recovered["scrubbed"], recovered["control"]
        found = Verdict(ours.low is not None and ours.clears(control), "Passing does not prove a hypothesis.")
        measure = f"The share of the {self._metric} recovered"
        return [found.comparing(measure, {"the hypothesis": ours}, {"random donors": control}, ".0%"), *blocks]

    @property
    def _metric(self) -> str:
        return metric_label(self.settings["metric"])

    def _runs(self, shares: dict[str, str]) -> Table:
        changes = self.found.mean_absolute_changes
        rows = [
            {
                "run": label,
                self._metric: with_interval(self.found.means[run], ".3f"),
                "absolute change": with_interval(changes.get(run), ".3f"),
                "recovered": shares.get(run, "-"),
            }
            for run, label in _LABELS.items()
        ]
        caption = (
            f"{len(self.prompts)} prompts, {self.settings['draws']} draws; 95% intervals over prompts. Errors of "
            "opposite sign cancel in the mean, but not in the absolute change from each prompt's own value."
        )
        return Table.of(rows, caption=caption)

    def _claims(self) -> Table:
        rows = [
            {
                "claim": f"{'· ' * claim.depth}{claim.site}" + (f" into {claim.into}" if claim.into else ""),
                "at": "all" if claim.at is None else str(claim.at),
                "donors agree on": claim.agree,
                "fewest donors": claim.fewest_donors,
                "median": f"{claim.median_donors:g}",
            }
            for claim in self.found.claims
        ]
        nested = any(claim.depth for claim in self.found.claims)
        caption = "A dot marks a parent of the claim above it. " if nested else ""
        if self.found.layouts > 1:
            caption += f"All donors, random ones too, stay within {self.found.layouts} groups of prompts that line up."
        return Table.of(rows, "Hypothesis", caption.strip())

    def _changes(self) -> Curves:
        ranks = list(range(1, len(self.prompts) + 1))
        curves = [
            Curve(_LABELS[run], ranks, np.sort(self.found.absolute_changes[run]).tolist(), control=run == "control")
            for run in ("scrubbed", "control")
        ]
        return Curves(curves, "prompts, in order of change", "absolute change", "Change in each prompt")

    def _worst(self) -> Table:
        values, changes = self.found.values, self.found.absolute_changes["scrubbed"]
        rows = [
            {
                "prompt": index,
                "text": join_tokens(self.tokens(index))[-80:],
                "unscrubbed": number(values["clean"][index], ".3f"),
                "scrubbed": number(values["scrubbed"][index], ".3f"),
                "absolute change": number(changes[index], ".3f"),
            }
            for index in np.argsort(changes)[::-1][:_WORST]
        ]
        return Table.of(rows, "Explained worst")
