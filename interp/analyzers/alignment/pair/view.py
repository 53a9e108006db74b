"""The findings of an alignment, and their report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from interp.analyzers.alignment.cosines import KINDS, ShuffledRange, bracketed
from interp.analyzers.alignment.pair.layers import LayerGrids
from interp.analyzers.alignment.pair.study import HeldOutStudy, MapScores
from interp.analyzers.alignment.reading.features import FeatureSpace, RecordedSpace
from interp.analyzers.alignment.similarity import CalibratedGrid, Similarities
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Fold, Heatmap, Note, Table, number
from interp.stats import Estimate, Floats


@dataclass(frozen=True, kw_only=True)
class AlignmentMetrics(HeldOutStudy):
    """The first six are the values of `scores`: the fitted map's three cosines, and each control's displacement."""

    displacement: float
    pointwise: float
    offset: float
    shuffled: float
    untrained: float | None
    exact_rotation: float
    rank: int
    layers: LayerGrids | None
    similarity: Similarities | None


@dataclass(frozen=True)
class AlignmentFindings:
    metrics: AlignmentMetrics
    source: FeatureSpace
    target: RecordedSpace
    sites_compared: list[list[str]]


def alignment_report(fitted: Artifact[AlignmentFindings]) -> list[Block]:
    found, metrics, sizes = fitted.found, fitted.found.metrics, fitted.found.metrics.sizes
    unit, folds = ("concepts", f" in each of {metrics.folds} folds") if metrics.folds else ("items", "")
    rank = f"rank {metrics.rank}" if fitted.settings["whiten"] else f"all {metrics.rank} dimensions, unwhitened"
    blocks: list[Block] = [
        metrics.scores.verdict.comparing(
            "Held-out displacement",
            {"the fitted map": metrics.scores.fitted["displacement"]},
            {
                "shuffled pairs": metrics.shuffled,
                "an untrained target": (metrics.scores.untrained or {}).get("displacement"),
            },
        ),
        Note(f"From {found.source} to {found.target}."),
        Note(
            f"Fitted on {sizes['train']:,} {unit} and scored on {sizes['test']:,} others{folds}, paired by "
            f"{metrics.paired_by}, at {rank}. Scores depend on the rank."
        ),
        _scores(metrics.scores, f"Held-out {unit}", _caption(metrics.scores, unit)),
    ]
    if classes := metrics.class_scores:
        caption = "Under the same map, which has seen other items of these classes. Intervals resample classes."
        blocks.append(_scores(classes, f"Centroids of the held-out items, in {classes.classes} classes", caption))
    if metrics.similarity:
        blocks.append(_similarity(metrics.similarity, bool(metrics.layers), fitted.settings["permutations"]))
    return [*blocks, *(_layers(metrics.layers, metrics.similarity, found.sites_compared) if metrics.layers else [])]


def _caption(scores: MapScores, unit: str) -> str:
    caption = (
        "Displacement is cos(a_i - a_j, b_i - b_j), pointwise cos(a_i, b_i), and offset cos(a_i - b_i, a_j - b_j). "
        f"Brackets are 95% intervals over {unit} or, for shuffled pairs, the range of {scores.shuffles} shuffles"
    )
    caption += f" (p = {scores.p:.3f})." if unit == "concepts" else "."
    return caption if scores.untrained else f"{caption} No untrained control was run: see the setting `untrained`."


def _scores(scores: MapScores, title: str, caption: str) -> Table:
    conditions: dict[str, Mapping[str, Estimate | ShuffledRange] | None] = {
        "fitted map": scores.fitted,
        "shuffled pairs": scores.shuffled,
        "untrained target": scores.untrained,
        "fitted minus untrained": scores.above_untrained,
    }
    rows = [{"": name} | {kind: bracketed(own[kind]) for kind in KINDS} for name, own in conditions.items() if own]
    rows.append(
        {"": "exact rotation of the source"} | {kind: number(scores.rotation[kind].value, ".3f") for kind in KINDS}
    )
    return Table.of(rows, title, caption)


def _measures(found: Similarities) -> dict[str, CalibratedGrid]:
    return {"mutual kNN": found.mutual_knn, "CKA": found.cka, "unbiased CKA": found.unbiased_cka}


def _similarity(found: Similarities, by_layer: bool, permutations: int) -> Table:
    rows = [
        {"": label, "at": where}
        | {key: number(getattr(one, key), ".3f") for key in ("score", "threshold", "calibrated", "p")}
        for name, measure in _measures(found).items()
        for label, where, one in [(name, "the map's sites", measure.site), ("", "best pair of layers", measure.best)]
        if label or by_layer
    ]
    caption = (
        f"On {found.items:,} items, with k = {found.k}; kNN scores compare only at equal sizes. The threshold is the "
        f"95th percentile under {permutations} permutations"
        f"{', each searched over all layers for the best pair' * by_layer}. "
        "Calibrated is (score - threshold) / (1 - threshold)."
    )
    return Table.of(rows, "Similarity without a map", caption)


def _layers(grids: LayerGrids, similarity: Similarities | None, sites: list[list[str]]) -> list[Block]:
    (row_stem, rows), (column_stem, columns) = map(_shortened, sites)

    def heatmap(values: Floats, title: str, caption: str = "") -> Heatmap:
        return Heatmap(values, rows, columns, "source \\ target", title, caption, limit=1)

    stems = "".join(f" {axis} are {stem}N." for axis, stem in (("Rows", row_stem), ("Columns", column_stem)) if stem)
    caption = (
        f"A map for each pair, at rank {grids.rank}.{stems} With shuffled pairs no cell is further than "
        f"{abs(grids.shuffled).max():.3f} from zero. The largest cell is chosen on held-out data, so it is a little "
        "optimistic."
    )
    more = [heatmap(grids.pointwise, "Pointwise"), heatmap(grids.shuffled, "Displacement with shuffled pairs")]
    for name, measure in _measures(similarity).items() if similarity else ():
        more.append(heatmap(measure.grid, name, f"Raw; the threshold is {measure.best.threshold:.3f}."))
    return [heatmap(grids.displacement, "Displacement by layer", caption), Fold("Other measures by layer", more)]


def _shortened(sites: Sequence[str]) -> tuple[str, list[str]]:
    """What the numbered sites' names begin with, and the names without it."""
    stems = [stem + dot for stem, dot, last in (site.rpartition(".") for site in sites) if last.isdecimal()]
    stem = stems[0] if len(set(stems)) == 1 < len(stems) else ""
    return stem, [site.removeprefix(stem) for site in sites]
