"""The tables and curves that every probe report shows: a predictor beside its controls."""

from collections.abc import Mapping, Sequence

from interp.analyzers.probes.evaluation.cross_validation import Band, HeldOutMetrics, Scoreboard
from interp.report import Block, Curve, Curves, Note, Table, Verdict, with_interval

_CONTROLS = {
    "static": "the static probe (its last value)",
    "length": "length alone",
    "prompt": "the prompt's features alone",
    "tfidf": "TF-IDF of the text",
    "first_token": "TF-IDF of the first token",
    "logprob": "mean token log-probability",
    "shuffled_time": "shuffled time",
    "permuted": "permuted labels",
    "untrained": "an untrained probe",
    "columns": "the baseline columns",
    "counts": "length and role counts",
    "source": "the source probe, on its own model",
    "ceiling": "a probe trained on the target",
    "shuffled_pairs": "a map fitted on shuffled pairs",
    "left_out": "the bank without this probe",
    "random_basis": "a random basis",
}
_INTERVALS = (
    "95% intervals resample whole groups, and gains are paired. That of a random control also holds the variation "
    "between its draws, and needs two."
)
_FEW = 10
_REFERENCES = ("source", "ceiling")
"""Comparisons that a predictor is not expected to beat."""


def scoreboard(
    metrics: Scoreboard, subject: str, title: str = "On held-out groups", main: Sequence[Block] = ()
) -> list[Block]:
    rows = [[subject, with_interval(metrics.auroc, ".3f"), ""]]
    for name, control in metrics.controls.items():
        rows.append([control_name(name), with_interval(control.auroc, ".3f"), with_interval(control.gain, "+.3f")])
    named = {
        "Average precision": metrics.average_precision,
        "F1": metrics.f1,
        "balanced accuracy": metrics.balanced_accuracy,
    }
    others = [f"{name} {with_interval(figure)}" for name, figure in named.items() if figure]
    caption = f"{'; '.join(others)}{'. ' if others else ''}{_INTERVALS}"
    beaten = {
        control_name(name): one.gain.at_least > 0 for name, one in metrics.controls.items() if name not in _REFERENCES
    }
    controls = {control_name(name): one.auroc for name, one in metrics.controls.items() if name not in _REFERENCES}
    verdict = Verdict.over(subject, beaten).comparing("Held-out AUROC", {subject: metrics.auroc}, controls)
    table = Table(["predictor", "AUROC", "gain over it"], rows, title, caption, marked=[0])
    return [verdict.showing(*main), table]


def control_name(key: str) -> str:
    return _CONTROLS.get(key, key)


def sizes_note(metrics: HeldOutMetrics) -> Note:
    test = metrics.balance["test"]
    shown = {"cross-validated": test} if (metrics.folds or 1) > 1 else metrics.balance
    parts = [
        f"{name} {own.positive + own.negative:,} ({own.positive:,} positive, {own.groups:,} groups)"
        for name, own in shown.items()
    ]
    dropped = {"by the label function": metrics.left_out, "for having no reasoning": metrics.no_reasoning}
    left_out = [f" {count:,} left out {why}." for why, count in dropped.items() if count]
    few = min(test.positive, test.negative, test.groups) < _FEW
    doubt = " So few are scored that even the intervals are not to be trusted." if few else ""
    return Note(f"Examples: {'; '.join(parts)}.{''.join(left_out)}{doubt}")


def band_curves(bands: Mapping[str, Band], over: str) -> Curves:
    curves = [
        Curve(name, [100 * i / (len(band.mean) - 1) for i in range(len(band.mean))], band.mean, band.low, band.high)
        for name, band in bands.items()
    ]
    caption = "The mean over held-out examples, with a 95% band from resampling groups."
    return Curves(curves, f"% of {over}", "probability", "Trajectories by outcome", caption)
