"""The findings of an outcome classifier, and their report."""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.probes.evaluation.tables import band_curves, scoreboard, sizes_note
from interp.analyzers.probes.outcome.study import CutScores, SubsetScore
from interp.analyzers.probes.probe.findings import ProbeFindings, ProbeMetrics
from interp.report import Block, Curve, Curves, Fold, Note, Table, number, percent, with_interval
from interp.store import Omittable

_NAMES = {"forest": "A random forest", "logistic": "An L1 logistic regression", "boosted": "Boosted trees"}


@dataclass(frozen=True, kw_only=True)
class OutcomeMetrics(ProbeMetrics):
    early_warning: list[CutScores]
    by_percentage: list[CutScores]
    feature_subsets: Omittable[list[SubsetScore]] = None
    importances: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class OutcomeFindings(ProbeFindings):
    metrics: OutcomeMetrics


def outcome_report(fitted: Artifact[OutcomeFindings]) -> list[Block]:
    metrics, reads = fitted.found.metrics, fitted.found.reads
    strongest = sorted(metrics.importances.items(), key=lambda item: -item[1])
    used = Table.of({"feature": name, "share": percent(share)} for name, share in strongest[:15])
    blocks: list[Block] = [
        Note(
            f"{_NAMES[fitted.settings['classifier']]} on {len(strongest)} features of the trajectory of a probe on "
            f"{', '.join(reads.sites)}, with {reads.pool} pooling. It sees nothing of the answer."
        ),
        sizes_note(metrics),
        *scoreboard(metrics, "the trajectory"),
        band_curves(fitted.found.bands or {}, "the reasoning"),
        *_early_warning(metrics.early_warning, metrics.by_percentage),
        Fold("The features that it used most", [used]),
    ]
    if subsets := sorted(metrics.feature_subsets or (), key=lambda entry: -entry.auroc.value):
        rows = [{"groups": ", ".join(entry.groups), "AUROC": with_interval(entry.auroc, ".3f")} for entry in subsets]
        caption = "The best of so many is flattered by the choice."
        blocks.append(Fold("Every set of groups", [Table.of(rows, caption=caption)]))
    return blocks


def _early_warning(by_tokens: Sequence[CutScores], by_share: Sequence[CutScores]) -> list[Block]:
    blocks: list[Block] = []
    if len(by_tokens) > 1:
        x = [point.tokens or 0 for point in by_tokens]
        curves = [
            Curve.of("the trajectory", x, [point.trajectory for point in by_tokens]),
            Curve.of("the static probe", x, [point.static for point in by_tokens]),
            Curve("TF-IDF", x, [point.tfidf.value for point in by_tokens], control=True),
            Curve("length alone", x, [point.length.value for point in by_tokens], control=True),
        ]
        blocks.append(Curves(curves, "tokens of reasoning seen", "test AUROC", "Early warning", log_x=True))
    rows = [
        {
            "cut at": f"{point.tokens} tokens" if point.tokens else f"{point.percent}%",
            "cut short": percent(point.still_reasoning),
            "trajectory": with_interval(point.trajectory),
            "static": with_interval(point.static),
            "gain": with_interval(point.gain, "+.2f"),
            "TF-IDF": number(point.tfidf.value),
            "length": number(point.length.value),
        }
        for point in (*by_tokens, *by_share)
    ]
    caption = "Only a cut at a count of tokens could be made live: a percentage needs the final length."
    return [*blocks, Table.of(rows, "AUROC with the reasoning cut", caption)] if rows else blocks
