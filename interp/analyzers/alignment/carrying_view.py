"""The report of a carried direction."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Note, Table, Verdict, number, percent, with_interval

CONTROLS = {"random": "random directions", "random_maps": "random rotations in place of the map"}


def carry_verdict(metrics: Mapping[str, Any], kept: float) -> Verdict:
    ours = metrics["carried"]["shift"]["value"]
    rivals = [
        f"{count} of the {len(metrics[key]['shifts'])} {name}"
        for key, name in CONTROLS.items()
        if (count := sum(shift >= ours for shift in metrics[key]["shifts"]))
    ]
    if not rivals:
        return Verdict.over("the carried direction", dict.fromkeys(CONTROLS.values(), True))
    advice = f" The map keeps only {percent(kept)} of the direction; try a higher `rank`." * (kept < 0.5)
    return Verdict(False, f"The answer shifts as far under {' and '.join(rivals)}.{advice}")


def carry_report(fitted: Artifact) -> list[Block]:
    rows = [
        [name, with_interval(fitted[key]["shift"], "+.2f"), number(fitted[key]["kl"], ".3f"), ""]
        for key, name in (("carried", "carried direction"), ("opposite", "its opposite"))
    ]
    for key, name in CONTROLS.items():
        shifts, found = fitted[key]["shifts"], fitted[key]
        spread = f"from {min(shifts):+.2f} to {max(shifts):+.2f}"
        rows.append([f"{len(shifts)} {name}", spread, number(found["kl"], ".3f"), number(found["p"], ".3f")])
    return [
        carry_verdict(fitted.metrics, fitted["kept"]),
        Note(
            f"From {titled(fitted['source'])} to {fitted['site']}, at strength {fitted.settings['strength']:g}. The "
            f"map has a held-out displacement of {fitted['displacement']:.2f}, and its {fitted['rank']} components "
            f"hold {percent(fitted['kept'])} of the direction's squared length."
        ),
        Table(
            ["added", "change in logit difference", "KL, nats", "p"],
            rows,
            f"On {fitted['sizes']['test']:,} prompts",
            "Answer minus contrast, with a 95% interval over prompts. The controls have the carried direction's "
            "length, and p is (1 + those that shift the answer as far) / (1 + their number). KL is how far the whole "
            "next-token distribution moves.",
        ),
    ]
