"""The findings of a cast, and their report."""

from dataclasses import dataclass

from interp.analyzers.alignment.casting.scoring import NeighbourScores
from interp.analyzers.alignment.reading.features import FeatureSpace, RecordedSpace
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Curve, Curves, Note, Table, number, with_interval

_ROWS = {
    "cast": "cast, with its head",
    "adapter": "its adapter alone",
    "target": "target alone",
    "whitened": "target, whitened",
    "ridge": "ridge map to the source",
    "shuffled": "cast of a shuffled cache",
    "concatenated": "both, concatenated",
    "source": "source",
}


@dataclass(frozen=True, kw_only=True)
class CastMetrics(NeighbourScores):
    measure: str
    gain: float
    rank: int
    sizes: dict[str, int]
    paired_by: str
    outside: bool
    """Whether the held-out items are those that the shadow lacks."""


@dataclass(frozen=True, kw_only=True)
class CastFindings:
    metrics: CastMetrics
    target: FeatureSpace
    source: RecordedSpace
    losses: dict[str, list[float]]


def cast_report(fitted: Artifact[CastFindings]) -> list[Block]:
    found, metrics = fitted.found, fitted.found.metrics
    sizes, measure, shared = metrics.sizes, metrics.measure, f"source's {metrics.k} neighbours found"
    main, also = (metrics.accuracy, metrics.neighbours) if metrics.accuracy else (metrics.neighbours or {}, None)
    rows = [
        {
            "": name,
            "accuracy" if metrics.accuracy else shared: with_interval(main[key], ".3f"),
            "gain over the target": "" if key == "target" else with_interval(metrics.gains[key], "+.3f"),
            **({shared: number(also[key].value, ".3f")} if also else {}),
        }
        for key, name in _ROWS.items()
        if key in main
    ]
    how = (
        "Accuracy is how often an item's nearest other held-out item, by cosine, has its label."
        if measure == "accuracy"
        else "With classes in a column 'label', nearest-neighbour accuracy is reported too."
    )
    lead = f"The cast minus ridge is {with_interval(metrics.lead['ridge'], '+.3f')}. Intervals are 95%, over items."
    held = "that the shadow lacks, so the source has no score" if metrics.outside else "that training never saw"
    tasked = (
        " Both casts were also trained on the task, and the other rows were not." if fitted.settings["task"] else ""
    )
    steps = list(range(1, len(found.losses["cast"]) + 1))
    curves = [Curve(_ROWS[key], steps, losses, control=key != "cast") for key, losses in found.losses.items()]
    return [
        metrics.verdict.comparing(
            "Held-out nearest-neighbour accuracy" if metrics.accuracy else "The share of the source's neighbours found",
            {"the cast": main["cast"]},
            {
                "the target alone": main["target"],
                "a shuffled cache": main["shuffled"],
                "whitening alone": main["whitened"],
            },
            ".3f",
        ),
        Note(f"{found.source}, cast into {found.target} by {fitted.settings['method']}."),
        Note(
            f"Trained on {sizes['train']:,} cached items, paired by {metrics.paired_by}, with a head of width "
            f"{metrics.rank}. Scored on {sizes['test']:,} items {held}.{tasked}"
        ),
        Table.of(rows, "Held-out nearest neighbours", f"{how} {lead}"),
        Curves(curves, "step", "relational loss, nats", "Training"),
    ]
