"""The report of an outcome classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.probes.evaluation.tables import band_curves, estimates_curve, scoreboard, sizes_note
from interp.report import Block, Curves, Fold, Note, Table, number, percent, with_interval

_NAMES = {"forest": "A random forest", "logistic": "An L1 logistic regression", "boosted": "Boosted trees"}


def outcome_report(fitted: Artifact) -> list[Block]:
    metrics, reads = fitted.metrics, fitted.data["reads"]
    strongest = sorted(metrics["importances"].items(), key=lambda item: -item[1])
    blocks: list[Block] = [
        Note(
            f"{_NAMES[fitted.settings['classifier']]} on {len(strongest)} features of the trajectory of a probe on "
            f"{', '.join(reads['sites'])}, with {reads['pool']} pooling. It sees nothing of the answer."
        ),
        sizes_note(metrics),
        *scoreboard(metrics, "the trajectory"),
        band_curves(fitted.data["bands"], "the reasoning"),
        *_early_warning(metrics["early_warning"], metrics["by_percentage"]),
        Fold(
            "The features that it used most",
            [Table(["feature", "share"], [[n, percent(s)] for n, s in strongest[:15]])],
        ),
    ]
    if subsets := sorted(metrics.get("feature_subsets", ()), key=lambda entry: -entry["auroc"]["value"]):
        rows = [[", ".join(entry["groups"]), with_interval(entry["auroc"], ".3f")] for entry in subsets]
        caption = "The best of so many is flattered by the choice."
        blocks.append(Fold("Every set of groups", [Table(["groups", "AUROC"], rows, caption=caption)]))
    return blocks


def _early_warning(by_tokens: Sequence[Mapping[str, Any]], by_share: Sequence[Mapping[str, Any]]) -> list[Block]:
    blocks: list[Block] = []
    if len(by_tokens) > 1:
        x = [point["tokens"] for point in by_tokens]
        names = {
            "trajectory": "the trajectory",
            "static": "the static probe",
            "tfidf": "TF-IDF",
            "length": "length alone",
        }
        curves = [
            estimates_curve(name, x, [point[key] for point in by_tokens], control=key in ("tfidf", "length"))
            for key, name in names.items()
        ]
        blocks.append(Curves(curves, "tokens of reasoning seen", "test AUROC", "Early warning", log_x=True))
    rows = [
        [
            f"{point['tokens']} tokens" if "tokens" in point else f"{point['percent']}%",
            percent(point.get("still_reasoning")),
            *(with_interval(point[key]) for key in ("trajectory", "static")),
            with_interval(point["gain"], "+.2f"),
            *(number(point[key]["value"]) for key in ("tfidf", "length")),
        ]
        for point in (*by_tokens, *by_share)
    ]
    columns = ["cut at", "cut short", "trajectory", "static", "gain", "TF-IDF", "length"]
    caption = "Only a cut at a count of tokens could be made live: a percentage needs the final length."
    return [*blocks, Table(columns, rows, "AUROC with the reasoning cut", caption)] if rows else blocks
