"""The report of a first-token probe, and its predictions."""

from typing import Any

from interp.analyzers import Result
from interp.analyzers.base.artifact import Artifact
from interp.analyzers.probes.evaluation.tables import scoreboard, sizes_note
from interp.report import Block, Curve, Curves, Note, Table, number, quoted, with_interval


class FirstTokenResult(Result):
    def records(self) -> list[dict[str, Any]]:
        found = zip(self["first_tokens"], self["probabilities"], self["predicted"], strict=True)
        return [{"prompt": i, "first_token": t, "probability": p, "predicted": c} for i, (t, p, c) in enumerate(found)]

    def findings(self) -> list[Block]:
        rows = [
            [
                str(r["prompt"]),
                quoted(r["first_token"]),
                number(r["probability"]),
                "positive" if r["predicted"] else "negative",
            ]
            for r in self.records()[:50]
        ]
        table = Table(["prompt", "first token", "probability", "predicted"], rows)
        return [table, *scoreboard(self["metrics"], "the probe", "When it was fitted, on held-out groups")]


def first_token_report(fitted: Artifact) -> list[Block]:
    metrics, along = fitted.metrics, fitted.metrics["separability"]
    blocks: list[Block] = [
        Note(f"A linear probe on {fitted['site']} at the first thinking token."),
        sizes_note(metrics),
        *scoreboard(metrics, "the probe", "Out of fold"),
    ]
    if within := metrics.get("within"):
        rows = [[str(w["value"]), f"{w['examples']:,}", with_interval(w["auroc"], ".3f")] for w in within]
        caption = "Pooling rewards a probe that only recognises the kind of prompt. A dash means one class only."
        blocks.append(Table([fitted.settings["within"], "examples", "AUROC"], rows, "Within each kind", caption))
    curves = [
        Curve("labels", along["percent"], along["J"]),
        Curve("permuted", along["percent"], along["permuted"], control=True),
    ]
    rows = [
        [name, *(number(j, ".3f") for j in along[key])] for name, key in (("labels", "J"), ("permuted", "permuted"))
    ]
    caption = "J is the squared distance between the classes' means over their total variance, after z-scoring."
    return [
        *blocks,
        Curves(curves, "% of the reasoning", "J", "Separability along the trace", caption),
        Table(["J at", *(f"{percent}%" for percent in along["percent"])], rows),
    ]
