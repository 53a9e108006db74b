"""Attention profiles as a heat map, and the report of a probe on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers import Result
from interp.analyzers.probes.attention_profile.profiles import PHASES
from interp.analyzers.probes.evaluation.cross_validation import HeldOutMetrics, Scoreboard
from interp.analyzers.probes.evaluation.tables import scoreboard, sizes_note
from interp.report import Block, Heatmap, Note, Table, Verdict, number, quoted, with_interval
from interp.stats import Estimate, Floats, Ints
from interp.store import Omittable


@dataclass(frozen=True, kw_only=True)
class ProfileLayout:
    """What the entries of a profile vector stand for."""

    clusters: Sequence[Sequence[int]]
    roles: Sequence[str]
    features: list[str]


@dataclass(frozen=True, kw_only=True)
class ProfileFindings(ProfileLayout):
    vectors: Floats
    """`[prompt, feature]`."""
    counts: Ints
    """`[prompt, role]`: how many tokens have the role."""
    present: NDArray[np.bool_]
    probabilities: Omittable[list[float]] = None
    """With a fitted probe, as are its `metrics`."""
    metrics: Omittable[Scoreboard] = None


@dataclass(frozen=True, kw_only=True)
class ProfileMetrics(HeldOutMetrics):
    svc: Estimate
    difference: Floats
    """For each feature, the positive class's mean minus the negative's, in standard deviations."""
    adjusted_rand: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class ProfileProbeFindings(ProfileLayout):
    metrics: ProfileMetrics


class ProfileResult(Result[ProfileFindings]):
    """`result["vectors"]` has one for each prompt, named by `result["features"]`; `to_frame()` joins the two."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": index,
                **({"probability": self.found.probabilities[index]} if self.found.probabilities else {}),
                **dict(zip(self.found.features, vector, strict=True)),
                **{
                    f"has.{role}": has
                    for role, has in zip(self.found.roles, self.found.present[index].tolist(), strict=True)
                },
            }
            for index, vector in enumerate(self.found.vectors.tolist())
        ]

    def findings(self) -> list[Block]:
        vectors = self.found.vectors.reshape(len(self.prompts), -1, len(self.found.roles))
        having = self.found.present.sum(0)
        means = [
            [total / count if count else None for total, count in zip(row, having, strict=True)]
            for row in vectors.sum(0)
        ]
        even = np.mean([1 / len(prompt["token_ids"]) for prompt in self.prompts])
        caption = (
            "The strongest head's attention to a token of each role, as a mean over the prompts that have the role. It "
            "falls with a prompt's length: evenly spread, it would be "
            f"{even:.3f} at the first step."
        )
        blocks: list[Block] = [profile_map(means, self.found.clusters, self.found.roles, "Attention profile", caption)]
        if self.found.probabilities and self.found.metrics:
            rows = [[str(index), number(value)] for index, value in enumerate(self.found.probabilities[:50])]
            table = Table(["prompt", "probability"], rows)
            return [*blocks, table, *scoreboard(self.found.metrics, "the profile", "When it was fitted", [table])]
        peaks = np.ma.masked_invalid(np.array(means, dtype=float)).max(0)
        finding = (
            f"The strongest attention goes to the role {quoted(self.found.roles[peaks.argmax()])}, at {peaks.max():.2f}"
        )
        return [Verdict(None, f"{finding}, where even attention would give {even:.2f}."), *blocks]


def profile_report(fitted: ProfileProbeFindings) -> list[Block]:
    metrics = fitted.metrics
    gaps = metrics.difference.reshape(-1, len(fitted.roles))
    caption = "The positive class's mean minus the negative's, in standard deviations. An absent role counts as 0."
    rows = [[name, number(index, ".3f")] for name, index in metrics.adjusted_rand.items()]
    return [
        sizes_note(metrics),
        *scoreboard(metrics, "the profile", "L1 logistic regression, out of fold"),
        Note(f"An RBF support-vector classifier on the same folds has AUROC {with_interval(metrics.svc, '.3f')}."),
        profile_map(gaps, fitted.clusters, fitted.roles, "Where the classes differ", caption),
        Table(
            ["column", "adjusted Rand index"], rows, "Do Ward clusters of the vectors follow a column?", "0 is chance."
        ),
    ]


def profile_map(
    values: Any, clusters: Sequence[Sequence[int]], roles: Sequence[str], title: str, caption: str
) -> Heatmap:
    rows = [f"layers {_runs(layers)}, {phase}" for layers in clusters for phase in PHASES]
    return Heatmap(values, rows, roles, "phase\\role", title, caption)


def _runs(layers: Sequence[int]) -> str:
    ordered = np.sort(layers)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return " ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
