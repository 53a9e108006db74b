"""Attribution patching as a map of estimates, and the largest beside their exact values and random ones."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import Dropped, show_dropped
from interp.analyzers.patching.view import SITE_AXES, describe_baselines, describe_patch, heatmaps, sender_name
from interp.report import Block, Fold, Note, Table, Verdict, as_head, with_interval
from interp.stats import Estimate, Floats


@dataclass(frozen=True)
class ScoredPatch:
    """The change in the metric: estimated, and `exact` if it was checked."""

    site: str
    at: str | None
    score: Estimate
    exact: Estimate | None


@dataclass(frozen=True, kw_only=True)
class EstimatedPatches:
    axes: list[str]
    labels: dict[str, list[Any]]
    kind: str
    scores: Floats
    """`[*axes]`: the mean estimated change."""
    clean: float
    corrupt: float | None
    largest: list[ScoredPatch]
    """By the size of the estimate; then any of the first layer that proved to be as large."""
    control: list[ScoredPatch]
    mean_over: list[str]
    explained: list[str | None] | None
    dropped: list[Dropped]


class AttributionPatchingResult(Result[EstimatedPatches]):
    """`scores` has the dimensions that `axes` names. `result.top(20)` is a circuit for `faithfulness`."""

    @property
    def importance(self) -> Floats:
        """For each sender, over all places: positive if it supports the clean behaviour, where the sign is known."""
        found, scores = self.found, self.found.scores
        summed = scores if found.axes[-1] in SITE_AXES else scores.sum(-1)
        lower_is_better = self.settings["metric"] == "kl" or (
            self.settings["metric"] not in ("logit_diff", "prob") and found.clean < (found.corrupt or -math.inf)
        )
        return summed * (1 if (self.settings["direction"] == "denoising") != lower_is_better else -1)

    def top(self, count: int = 10) -> list[str]:
        """The names of the senders that support the behaviour most, as edits and circuits take them."""
        found, importance = self.found, self.importance
        places = np.transpose(np.unravel_index(np.argsort(-importance, None, "stable")[:count], importance.shape))
        cells = ([found.labels[axis][i] for axis, i in zip(found.axes, place, strict=False)] for place in places)
        return [sender_name(found.kind, found.axes, cell) for cell in cells]

    def records(self) -> list[dict[str, Any]]:
        found = self.found
        exact = {(one.site, one.at): one.exact.value for one in (*found.largest, *found.control) if one.exact}
        rows = []
        for cell, score in zip(product(*found.labels.values()), found.scores.flat, strict=True):
            site, at = sender_name(found.kind, found.axes, cell), None if found.axes[-1] in SITE_AXES else cell[-1]
            row = {axis: entry for axis, entry in zip(found.axes, cell, strict=True) if axis != "site"}
            rows.append({"site": site, **row, "score": float(score), "exact": exact.get((site, at), math.nan)})
        return rows

    def findings(self) -> list[Block]:
        found, metric = self.found, metric_label(self.settings["metric"])
        method = describe_patch(self.settings, found.kind, found.axes, found.mean_over)
        caption = (
            "An estimate is first-order, and can be far off where a patch is large, as in the first layer. Intervals "
            "come from resampling the prompts, and are not corrected for picking the largest."
        )
        largest = _table(found.largest, f"Largest changes in {metric}", caption)
        return [
            self._verdict().showing(*[largest] * ("neuron" in found.axes or "feature" in found.axes)),
            Note(f"{method} All {found.scores.size:,} patches are estimated from one gradient."),
            Note(describe_baselines(self.settings, len(self.prompts), found.clean, found.corrupt, found.explained)),
            largest,
            *heatmaps(found.kind, found.labels, f"estimated change in {metric}", found.scores),
            *([Fold("The random ones", [_table(found.control)])] if found.control else []),
            *show_dropped(found.dropped),
        ]

    def _verdict(self) -> Verdict:
        ours, theirs = (
            [abs(one.exact.value) for one in group if one.exact] for group in (self.found.largest, self.found.control)
        )
        if not theirs:
            why = "Every patch is among the largest" if ours else "No estimate was checked (verify=0)"
            return Verdict(None, f"{why}, so there are no random ones to compare.")
        ours = ours[: self.settings["verify"]]
        reason = (
            f"Patched exactly, the {len(ours)} largest, led by {as_head(self.found.largest[0].site)}, move the "
            f"{metric_label(self.settings['metric'])} by a median of {np.median(ours):.2g}, and "
            f"{len(theirs)} random others by at most {max(theirs):.2g}."
        )
        return Verdict(bool(np.median(ours) > max(theirs)), reason)


def _table(patches: list[ScoredPatch], title: str = "", caption: str = "") -> Table:
    def shown(estimate: Estimate | None) -> str | None:
        return None if estimate is None else with_interval(estimate, "+.3g").removesuffix(" (no interval)")

    rows = [
        {"patched": as_head(one.site), "at": one.at, "estimate": shown(one.score), "exact": shown(one.exact)}
        for one in patches
    ]
    return Table.of(rows, title, caption)
