"""A probe's report, and its trajectories as shaded tokens and curves."""

import math
from os.path import commonprefix
from typing import Any

from interp.analyzers import Result
from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.analyzers.probes.data.spans import Spans
from interp.analyzers.probes.evaluation.cross_validation import Scoreboard
from interp.analyzers.probes.evaluation.tables import band_curves, scoreboard, sizes_note
from interp.analyzers.probes.probe.findings import ProbeFindings, ProbeMetrics, SiteScore, TrajectoryFindings
from interp.analyzers.probes.probe.readouts import series
from interp.report import (
    Block,
    Curve,
    Curves,
    Fold,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    Verdict,
    join_tokens,
    number,
    with_interval,
)
from interp.stats import Floats

_SHOWN, _PLOTTED, _LISTED = 12, 6, 50
_SHADING = "The darker a token, the higher the probability of the positive class."
_SHARED = 8
"""An opening of so many tokens that all prompts share, such as a system prompt, is shown only once."""
_KINDS = {
    "pooled": "A pooled probe",
    "linear": "A linear probe",
    "stable": "A coordinate-stable linear probe",
    "quadratic": "A coordinate-stable probe of degree 2",
}


class ProbeResult(Result[TrajectoryFindings]):
    """`result["trajectories"]` has a probability for each token of each prompt, and `result["spans"]` its parts."""

    def series(self) -> list[tuple[Floats, Floats]]:
        """Each trajectory over its prompt and over its reasoning, as `TrajectoryFeatures` takes them."""
        found = zip(self.found.trajectories, self.found.spans, self.found.first_read, strict=True)
        return [series(trajectory, Spans.from_dict(spans), first) for trajectory, spans, first in found]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": index,
                "position": position,
                "token": token,
                "span": next(
                    (name for name, span in self.found.spans[index].items() if position in range(*span)), None
                ),
                "probability": probability,
            }
            for index, prompt in enumerate(self.prompts)
            for position, (token, probability) in enumerate(
                zip(prompt["tokens"], self.found.trajectories[index], strict=True)
            )
        ]

    def findings(self) -> list[Block]:
        count, found = len(self.prompts), self.found
        blocks: list[Block] = [self._summary()] if count > 1 or found.outcomes else []
        shaded: list[Block] = [self._shaded(index) for index in range(min(count, _SHOWN))]
        curves = [
            Curve(f"prompt {i}", range(first, len(one)), one[first:])
            for i, (one, first) in enumerate(zip(found.trajectories[:_PLOTTED], found.first_read, strict=False))
        ]
        blocks += [*shaded, Curves(curves, "token", "probability", "Trajectories", y_range=(0, 1))]
        if count > _SHOWN:
            blocks.append(Note(f"The first {_SHOWN} of {count:,} prompts are shown; `to_frame()` has every token."))
        if isinstance(found.metrics, Scoreboard):
            subject = "the trajectory" if found.outcomes else "the probe"
            return [*blocks, *scoreboard(found.metrics, subject, "When it was fitted, on held-out groups", shaded)]
        ending = f"On the first prompt, the probe's probability ends at {found.trajectories[0][-1]:.2f}."
        return [Verdict(None, ending).showing(*shaded), *blocks]

    def _summary(self) -> Table:
        outcomes, rows = self.found.outcomes, []
        for index, trajectory in enumerate(self.found.trajectories[:_LISTED]):
            text = join_tokens(self.prompts[index]["tokens"][: self.found.spans[index]["prompt"][1]])
            read = trajectory[self.found.first_read[index] :] or [math.nan]
            rows.append(
                {"prompt": index, "text": text if len(text) <= 60 else f"…{text[-59:]}", "last": number(read[-1])}
                | {"highest": number(max(read)), "outcome": number(outcomes[index]) if outcomes else None}
            )
        return Table.of(rows)

    def _shaded(self, index: int) -> ShadedTokens:
        tokens, spans, first = self.prompts[index]["tokens"], self.found.spans[index], self.found.first_read[index]
        values = [None if position < first else value for position, value in enumerate(self.found.trajectories[index])]
        stopped = self.found.stopped_at[index] if self.found.stopped_at else None
        names = [name for name, (start, end) in spans.items() if start < end]
        # Each row runs up to the next, so that tags and the turn's end are shown too.
        shared = len(commonprefix([prompt["token_ids"] for prompt in self.prompts]))  # noqa: RUF071  (ids, not paths)
        skipped = min(shared, spans[names[0]][1] - 1) if index and shared >= _SHARED else 0
        edges = [skipped, *(spans[name][1] for name in names[:-1]), len(tokens)]
        rows = [
            ShadedRow(
                tokens[start:end],
                values[start:end],
                f"{name} …" if skipped and start == skipped else name,
                stopped - start if stopped is not None and start <= stopped < end else None,
            )
            for name, start, end in zip(names, edges, edges[1:], strict=False)
        ]
        ending = f"stopped at token {stopped}, with" if stopped is not None else "ends at"
        title = f"Prompt {index}: {ending} probability {self.found.trajectories[index][-1]:.2f}"
        return ShadedTokens(rows, title, limit=1, legend=_SHADING if index == 0 else "")


def probe_report(probe: Artifact[ProbeFindings]) -> list[Block]:
    found, metrics, reads = probe.found, probe.found.metrics, probe.found.reads
    kept = f" Epoch {metrics.epoch} of {len(metrics.validation_loss)} was kept." if metrics.validation_loss else ""
    blocks: list[Block] = [
        Note(f"{_KINDS[found.kind]} on {', '.join(reads.sites)}, with {reads.pool} pooling.{kept}"),
        sizes_note(metrics),
        *scoreboard(metrics, "the probe"),
    ]
    if components := probe.settings.get("components"):
        blocks.append(Note(f"Keeping {components} principal components makes its stability approximate."))
    if metrics.sweep and len(metrics.sweep) > 1:
        blocks += _sweep(metrics, metrics.sweep)
    if found.bands:
        blocks.append(band_curves(found.bands, "the tokens read"))
    if found.samples:
        shared = len(commonprefix([one.tokens for one in found.samples])) if found.samples[1:] else 0  # noqa: RUF071
        shown = slice(shared if _SHARED <= shared < min(len(one.tokens) for one in found.samples) else 0, None)
        rows = [
            ShadedRow(s.tokens[shown], s.trajectory[shown], "positive" if s.label else "negative")
            for s in found.samples
        ]
        blocks.append(ShadedTokens(rows, "Test examples, drawn at random", limit=1, legend=_SHADING))
    elif found.samples is None and found.bands:
        blocks.append(Note(WITHOUT_TEXTS))
    return blocks


def _sweep(metrics: ProbeMetrics, sweep: list[SiteScore]) -> list[Block]:
    names = [point.site.rpartition(".") for point in sweep]
    by_layer = len({kind for kind, _, _ in names}) == 1 and all(layer.isdecimal() for _, _, layer in names)
    x = [int(layer) for _, _, layer in names] if by_layer else list(range(len(sweep)))
    curves = [Curve.of("the probe", x, [point.auroc for point in sweep])]
    for key, name in (("tfidf", "TF-IDF"), ("permuted", "permuted labels")):
        curves.append(Curve(name, x, [metrics.controls[key].auroc.value] * len(x), control=True))
    caption = f"{metrics.site} was chosen by its validation loss, not by this curve."
    rows = [[p.site, f"{p.penalty:g}", number(p.validation_loss, ".3f"), with_interval(p.auroc, ".3f")] for p in sweep]
    return [
        Curves(curves, "layer" if by_layer else "site", "test AUROC", "The sweep", caption),
        Fold("The sweep in numbers", [Table(["site", "penalty", "validation loss", "test AUROC"], rows)]),
    ]
