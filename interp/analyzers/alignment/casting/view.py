"""The report of a cast."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Curve, Curves, Note, Table, Verdict, number, with_interval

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


def cast_verdict(lead: Mapping[str, Any]) -> Verdict:
    rivals = {"target": "the target alone", "shuffled": "a shuffled cache", "whitened": "whitening alone"}
    for name in (name for key, name in rivals.items() if lead[key]["low"] <= 0):
        return Verdict(False, f"The cast is not clearly better than {name}.")
    return Verdict.over("the cast", dict.fromkeys(rivals.values(), True))


def cast_report(fitted: Artifact) -> list[Block]:
    metrics, sizes, measure = fitted.metrics, fitted["sizes"], fitted["measure"]
    shared = f"source's {metrics['k']} neighbours found"
    header = ["", "accuracy" if measure == "accuracy" else shared, "gain over the target"]
    also = measure == "accuracy" and "neighbours" in metrics
    rows = [
        [
            name,
            with_interval(metrics[measure][key], ".3f"),
            "" if key == "target" else with_interval(metrics[f"{measure}_gain"][key], "+.3f"),
            *([number(metrics["neighbours"][key]["value"], ".3f")] if also else []),
        ]
        for key, name in _ROWS.items()
        if key in metrics[measure]
    ]
    how = (
        "Accuracy is how often an item's nearest other held-out item, by cosine, has its label."
        if measure == "accuracy"
        else "With classes in a column 'label', nearest-neighbour accuracy is reported too."
    )
    lead = f"The cast minus ridge is {with_interval(metrics['lead']['ridge'], '+.3f')}. Intervals are 95%, over items."
    held = "that the shadow lacks, so the source has no score" if fitted["outside"] else "that training never saw"
    tasked = (
        " Both casts were also trained on the task, and the other rows were not." if fitted.settings["task"] else ""
    )
    steps = list(range(1, len(fitted["losses"]["cast"]) + 1))
    curves = [Curve(_ROWS[key], steps, losses, control=key != "cast") for key, losses in fitted["losses"].items()]
    return [
        cast_verdict(metrics["lead"]),
        Note(f"{titled(fitted['source'])}, cast into {titled(fitted['target'])} by {fitted.settings['method']}."),
        Note(
            f"Trained on {sizes['train']:,} cached items, paired by {fitted['paired_by']}, with a head of width "
            f"{metrics['rank']}. Scored on {sizes['test']:,} items {held}.{tasked}"
        ),
        Table([*header, *([shared] if also else [])], rows, "Held-out nearest neighbours", f"{how} {lead}"),
        Curves(curves, "step", "relational loss, nats", "Training"),
    ]
