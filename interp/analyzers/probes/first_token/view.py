"""The findings of a first-token probe: its report, and its predictions."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.result import Result
from interp.analyzers.probes.evaluation.cross_validation import HeldOutMetrics, Scoreboard
from interp.analyzers.probes.evaluation.tables import scoreboard, sizes_note
from interp.report import Block, Curve, Curves, Note, Table, number, quoted, with_interval
from interp.stats import Estimate


@dataclass(frozen=True)
class KindScore:
    """The AUROC within one kind of prompt; None if that has one class only."""

    value: str
    examples: int
    auroc: Estimate | None


@dataclass(frozen=True)
class Separability:
    """How far apart the classes lie at each share of the reasoning, and with their labels permuted."""

    percent: list[int]
    J: list[float]
    permuted: list[float]


@dataclass(frozen=True, kw_only=True)
class FirstTokenMetrics(HeldOutMetrics):
    within: list[KindScore]
    separability: Separability


@dataclass(frozen=True)
class FirstTokenProbeFindings:
    metrics: FirstTokenMetrics
    site: str
    threshold: float


@dataclass(frozen=True, kw_only=True)
class FirstTokenFindings:
    probabilities: list[float]
    predicted: list[bool]
    first_tokens: list[str]
    probe: dict[str, Any]
    """What the fitted probe records of itself."""
    metrics: Scoreboard


class FirstTokenResult(Result[FirstTokenFindings]):
    """For each prompt, its first thinking token and the probe's prediction from it."""

    def records(self) -> list[dict[str, Any]]:
        found = zip(self.found.first_tokens, self.found.probabilities, self.found.predicted, strict=True)
        return [{"prompt": i, "first_token": t, "probability": p, "predicted": c} for i, (t, p, c) in enumerate(found)]

    def findings(self) -> list[Block]:
        rows = [
            {
                "prompt": index,
                "first token": quoted(token),
                "probability": number(self.found.probabilities[index]),
                "predicted": "positive" if self.found.predicted[index] else "negative",
            }
            for index, token in enumerate(self.found.first_tokens[:50])
        ]
        table = Table.of(rows)
        return [table, *scoreboard(self.found.metrics, "the probe", "When it was fitted, on held-out groups", [table])]


def first_token_report(fitted: Artifact[FirstTokenProbeFindings]) -> list[Block]:
    metrics, along = fitted.found.metrics, fitted.found.metrics.separability
    blocks: list[Block] = [
        Note(f"A linear probe on {fitted.found.site} at the first thinking token."),
        sizes_note(metrics),
        *scoreboard(metrics, "the probe", "Out of fold"),
    ]
    if metrics.within:
        rows = [[kind.value, f"{kind.examples:,}", with_interval(kind.auroc, ".3f")] for kind in metrics.within]
        caption = "Pooling rewards a probe that only recognises the kind of prompt. A dash means one class only."
        blocks.append(Table([fitted.settings["within"], "examples", "AUROC"], rows, "Within each kind", caption))
    series = {"labels": along.J, "permuted": along.permuted}
    curves = [Curve(name, along.percent, values, control=name == "permuted") for name, values in series.items()]
    rows = [[name, *(number(j, ".3f") for j in values)] for name, values in series.items()]
    caption = "J is the squared distance between the classes' means over their total variance, after z-scoring."
    return [
        *blocks,
        Curves(curves, "% of the reasoning", "J", "Separability along the trace", caption),
        Table(["J at", *(f"{percent}%" for percent in along.percent)], rows),
    ]
