"""The report of a carried direction."""

from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.artifact import Artifact
from interp.report import Block, Note, Table, number, percent, with_interval

CONTROLS = {"random": "random directions", "random_maps": "random rotations in place of the map"}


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
