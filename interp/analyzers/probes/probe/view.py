"""A probe's report, and its trajectories as shaded tokens and curves."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers import Result
from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.analyzers.probes.data.spans import Spans
from interp.analyzers.probes.evaluation.tables import band_curves, estimates_curve, scoreboard, sizes_note
from interp.analyzers.probes.probe.scorer import Series, series
from interp.report import (
    Block,
    Curve,
    Curves,
    Fold,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    join_tokens,
    number,
    with_interval,
)

_SHOWN, _PLOTTED, _LISTED = 12, 6, 50
_SHADING = "Blue is above one half and red below."
_KINDS = {
    "pooled": "A pooled probe",
    "linear": "A linear probe",
    "stable": "A coordinate-stable linear probe",
    "quadratic": "A coordinate-stable probe of degree 2",
}


class ProbeResult(Result):
    """`result["trajectories"]` has a probability for each token of each prompt, and `result["spans"]` its parts."""

    def series(self) -> list[tuple[Series, Series]]:
        """Each trajectory over its prompt and over its reasoning, as `TrajectoryFeatures` takes them."""
        found = zip(self["trajectories"], self["spans"], self["first_read"], strict=True)
        return [series(trajectory, Spans.from_dict(spans), first) for trajectory, spans, first in found]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": index,
                "position": position,
                "token": token,
                "span": next((name for name, span in self["spans"][index].items() if position in range(*span)), None),
                "probability": probability,
            }
            for index, prompt in enumerate(self.prompts)
            for position, (token, probability) in enumerate(
                zip(prompt["tokens"], self["trajectories"][index], strict=True)
            )
        ]

    def findings(self) -> list[Block]:
        count = len(self.prompts)
        blocks: list[Block] = [self._summary()] if count > 1 or "outcomes" in self.data else []
        blocks += [self._shaded(index) for index in range(min(count, _SHOWN))]
        curves = [Curve(f"prompt {i}", range(len(one)), one) for i, one in enumerate(self["trajectories"][:_PLOTTED])]
        blocks.append(Curves(curves, "token", "probability", "Trajectories", y_range=(0, 1)))
        if count > _SHOWN:
            blocks.append(Note(f"The first {_SHOWN} of {count:,} prompts are shaded; `to_frame()` has every token."))
        if self["metrics"]:
            subject = "the trajectory" if "outcomes" in self.data else "the probe"
            blocks += scoreboard(self["metrics"], subject, "When it was fitted, on held-out groups")
        return blocks

    def _summary(self) -> Table:
        outcomes, rows = self.data.get("outcomes"), []
        for index, trajectory in enumerate(self["trajectories"][:_LISTED]):
            text = join_tokens(self.prompts[index]["tokens"][: self["spans"][index]["prompt"][1]])
            read = trajectory[self["first_read"][index] :] or [None]
            row = [str(index), text if len(text) <= 60 else f"…{text[-59:]}", number(read[-1]), number(max(read))]
            rows.append(row + ([number(outcomes[index])] if outcomes else []))
        return Table(["prompt", "text", "last", "highest", *(["outcome"] if outcomes else [])], rows)

    def _shaded(self, index: int) -> ShadedTokens:
        tokens, spans, first = self.prompts[index]["tokens"], self["spans"][index], self["first_read"][index]
        values = [None if position < first else value for position, value in enumerate(self["trajectories"][index])]
        stopped = self.data.get("stopped_at", [None] * len(self.prompts))[index]
        names = [name for name, (start, end) in spans.items() if start < end]
        # Each row runs up to the next, so that tags and the turn's end are shown too.
        edges = [0, *(spans[name][1] for name in names[:-1]), len(tokens)]
        rows = [
            ShadedRow(
                tokens[start:end], values[start:end], name, stopped - start if stopped in range(start, end) else None
            )
            for name, start, end in zip(names, edges, edges[1:], strict=False)
        ]
        ending = f"stopped at token {stopped}, with" if stopped is not None else "ends at"
        title = f"Prompt {index}: {ending} probability {self['trajectories'][index][-1]:.2f}"
        return ShadedTokens(rows, title, _SHADING if index == 0 else "", centre=0.5, limit=0.5)


def probe_report(probe: Artifact) -> list[Block]:
    metrics, reads = probe.metrics, probe.data["reads"]
    kept = f" Epoch {metrics['epoch']} of {len(metrics['validation_loss'])} was kept." if "epoch" in metrics else ""
    blocks: list[Block] = [
        Note(f"{_KINDS[probe.data['kind']]} on {', '.join(reads['sites'])}, with {reads['pool']} pooling.{kept}"),
        sizes_note(metrics),
        *scoreboard(metrics, "the probe"),
    ]
    if components := probe.settings.get("components"):
        blocks.append(Note(f"Keeping {components} principal components makes its stability approximate."))
    if len(metrics.get("sweep", ())) > 1:
        blocks += _sweep(metrics)
    if probe.data.get("bands"):
        blocks.append(band_curves(probe.data["bands"], "the tokens read"))
    if samples := probe.data.get("samples"):
        rows = [ShadedRow(s["tokens"], s["trajectory"], "positive" if s["label"] else "negative") for s in samples]
        blocks.append(ShadedTokens(rows, "Test examples, drawn at random", _SHADING, centre=0.5, limit=0.5))
    elif samples is None and probe.data.get("bands"):
        blocks.append(Note(WITHOUT_TEXTS))
    return blocks


def _sweep(metrics: Mapping[str, Any]) -> list[Block]:
    sweep = metrics["sweep"]
    names = [point["site"].rpartition(".") for point in sweep]
    by_layer = len({kind for kind, _, _ in names}) == 1 and all(layer.isdecimal() for _, _, layer in names)
    x = [int(layer) for _, _, layer in names] if by_layer else list(range(len(sweep)))
    curves = [estimates_curve("the probe", x, [point["auroc"] for point in sweep])]
    for key, name in (("tfidf", "TF-IDF"), ("permuted", "permuted labels")):
        curves.append(estimates_curve(name, x, [metrics["controls"][key]["auroc"]] * len(x), control=True))
    caption = f"{metrics['site']} was chosen by its validation loss, not by this curve."
    rows = [
        [p["site"], f"{p['penalty']:g}", number(p["validation_loss"], ".3f"), with_interval(p["auroc"], ".3f")]
        for p in sweep
    ]
    return [
        Curves(curves, "layer" if by_layer else "site", "test AUROC", "The sweep", caption),
        Fold("The sweep in figures", [Table(["site", "penalty", "validation loss", "test AUROC"], rows)]),
    ]
