"""The report of an alignment."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.analyzers.alignment.cosines import KINDS, bracketed
from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Fold, Heatmap, Note, Table, Verdict, number
from interp.stats import ALPHA

_CONDITIONS = {
    "fitted": "fitted map",
    "shuffled": "shuffled pairs",
    "untrained": "untrained target",
    "above_untrained": "fitted minus untrained",
    "rotation": "exact rotation of the source",
}
_MEASURES = {"mutual_knn": "mutual kNN", "cka": "CKA", "unbiased_cka": "unbiased CKA"}


def alignment_report(fitted: Artifact) -> list[Block]:
    metrics, sizes = fitted.metrics, fitted["sizes"]
    unit = "concepts" if "folds" in metrics else "items"
    folds = f" in each of {fitted['folds']} folds" if "folds" in metrics else ""
    rank = f"rank {metrics['rank']}" if fitted.settings["whiten"] else f"all {metrics['rank']} dimensions, unwhitened"
    blocks: list[Block] = [
        alignment_verdict(metrics["scores"]),
        Note(f"From {titled(fitted['source'])} to {titled(fitted['target'])}."),
        Note(
            f"Fitted on {sizes['train']:,} {unit} and scored on {sizes['test']:,} others{folds}, paired by "
            f"{fitted['paired_by']}, at {rank}. Scores depend on the rank."
        ),
        _scores(metrics["scores"], f"Held-out {unit}", _caption(metrics["scores"], unit)),
    ]
    if classes := metrics["class_scores"]:
        caption = "Under the same map, which has seen other items of these classes. Intervals resample classes."
        blocks.append(_scores(classes, f"Centroids of the held-out items, in {classes['classes']} classes", caption))
    return [*blocks, *_similarity(fitted), *_layers(fitted)]


def alignment_verdict(scores: Mapping[str, Any]) -> Verdict:
    if scores["p"] > ALPHA:
        return Verdict(False, f"Maps fitted on shuffled pairs score as high as this one (p = {scores['p']:.2f}).")
    if "above_untrained" not in scores:
        return Verdict.over("the map", {"maps of shuffled pairs": True})
    if scores["above_untrained"]["displacement"]["low"] <= 0:
        return Verdict(
            False, "An untrained target aligns about as well, so this agreement need not come from training."
        )
    return Verdict.over("the map", {"maps of shuffled pairs": True, "an untrained target": True})


def _caption(scores: Mapping[str, Any], unit: str) -> str:
    caption = (
        f"Displacement is cos(a_i - a_j, b_i - b_j), pointwise cos(a_i, b_i), and offset cos(a_i - b_i, a_j - b_j). "
        f"Brackets are 95% intervals over {unit} or, for shuffled pairs, the range of {scores['shuffles']} shuffles"
    )
    caption += f" (p = {scores['p']:.3f})." if unit == "concepts" else "."
    return caption if "untrained" in scores else f"{caption} No untrained control was run: see the setting `untrained`."


def _scores(scores: Mapping[str, Any], title: str, caption: str) -> Table:
    rows = [
        [
            name,
            *(
                number(scores[key][kind]["value"], ".3f") if key == "rotation" else bracketed(scores[key][kind])
                for kind in KINDS
            ),
        ]
        for key, name in _CONDITIONS.items()
        if key in scores
    ]
    return Table(["", *KINDS], rows, title, caption)


def _similarity(fitted: Artifact) -> list[Block]:
    if (found := fitted["similarity"]) is None:
        return []
    scopes = {"site": "the map's sites"} | ({"best": "best pair of layers"} if fitted["layers"] else {})
    rows = [
        [
            name if scope == "site" else "",
            where,
            *(number(found[key][scope][part], ".3f") for part in ("score", "threshold", "calibrated", "p")),
        ]
        for key, name in _MEASURES.items()
        for scope, where in scopes.items()
    ]
    caption = (
        f"On {found['items']:,} items, with k = {found['k']}; kNN scores compare only at equal sizes. The threshold is "
        f"the 95th percentile under {fitted.settings['permutations']} permutations"
        f"{', each searched over all layers for the best pair' if fitted['layers'] else ''}. "
        "Calibrated is (score - threshold) / (1 - threshold)."
    )
    return [Table(["", "at", "score", "threshold", "calibrated", "p"], rows, "Similarity without a map", caption)]


def _layers(fitted: Artifact) -> list[Block]:
    if (grids := fitted["layers"]) is None:
        return []
    (row_stem, rows), (column_stem, columns) = map(_shortened, fitted["sites_compared"])

    def heatmap(values: Any, title: str, caption: str = "") -> Heatmap:
        return Heatmap(values, rows, columns, "source \\ target", title, caption, limit=1)

    noise = max(abs(value) for row in grids["shuffled"] for value in row)
    stems = "".join(f" {axis} are {stem}N." for axis, stem in (("Rows", row_stem), ("Columns", column_stem)) if stem)
    caption = (
        f"A map for each pair, at rank {grids['rank']}.{stems} With shuffled pairs no cell is further than "
        f"{noise:.3f} from zero. The largest cell is chosen on held-out data, so it is a little optimistic."
    )
    more = [heatmap(grids["pointwise"], "Pointwise"), heatmap(grids["shuffled"], "Displacement with shuffled pairs")]
    if similarity := fitted["similarity"]:
        more += [
            heatmap(similarity[key]["grid"], name, f"Raw; the threshold is {similarity[key]['best']['threshold']:.3f}.")
            for key, name in _MEASURES.items()
        ]
    return [heatmap(grids["displacement"], "Displacement by layer", caption), Fold("Other measures by layer", more)]


def _shortened(sites: Sequence[str]) -> tuple[str, list[str]]:
    """What the numbered sites' names begin with, and the names without it."""
    stems = [stem + dot for stem, dot, last in (site.rpartition(".") for site in sites) if last.isdecimal()]
    stem = stems[0] if len(set(stems)) == 1 < len(stems) else ""
    return stem, [site.removeprefix(stem) for site in sites]
