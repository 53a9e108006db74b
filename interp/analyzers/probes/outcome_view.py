"""A fitted outcome classifier: its report, and its prediction for new reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interp.analyzers.probes.boards import band_curves, estimates_curve, scoreboard, sizes_note
from interp.analyzers.probes.classifiers import apply_arrays
from interp.analyzers.probes.examples import Example
from interp.analyzers.probes.features import TrajectoryFeatures
from interp.analyzers.probes.fitted import FittedProbe
from interp.analyzers.probes.following import series
from interp.analyzers.probes.transcripts import Transcriber
from interp.analyzers.probes.view import ProbeResult
from interp.engine import Model, Tokenized
from interp.errors import InterpError
from interp.report import Block, Curves, Fold, Note, Table, number, percent, with_interval

_CLASSIFIER = "classifier."
_NAMES = {"forest": "A random forest", "logistic": "An L1 logistic regression", "boosted": "Boosted trees"}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedOutcome(FittedProbe):
    """It holds its probe, and traces and monitors as that does. Its results add `outcomes`: for each prompt, the
    classifier's score for the positive class, or None where there is no reasoning."""

    def findings(self) -> list[Block]:
        metrics, reads = self.metrics, self.data["reads"]
        strongest = sorted(metrics["importances"].items(), key=lambda item: -item[1])
        blocks: list[Block] = [
            Note(
                f"{_NAMES[self.settings['classifier']]} on {len(strongest)} features of the trajectory of a probe on "
                f"{', '.join(reads['sites'])}, with {reads['pool']} pooling. It sees nothing of the answer."
            ),
            sizes_note(metrics),
            *scoreboard(metrics, "the trajectory"),
            band_curves(self.data["bands"], "the reasoning"),
            *_early_warning(metrics["early_warning"], metrics["by_percentage"]),
            Fold(
                "The features that it used most",
                [Table(["feature", "share"], [[n, percent(s)] for n, s in strongest[:15]])],
            ),
        ]
        if ablations := sorted(metrics.get("ablations", ()), key=lambda entry: -entry["auroc"]["value"]):
            rows = [[", ".join(entry["groups"]), with_interval(entry["auroc"], ".3f")] for entry in ablations]
            caption = "The best of so many is flattered by the choice."
            blocks.append(Fold("Every set of groups", [Table(["groups", "AUROC"], rows, caption=caption)]))
        return blocks

    def _reader(self, model: Model) -> Transcriber:
        if self.settings["answer_from"] and not (self.answer_from or self.answer_marker):
            raise InterpError(
                f"This classifier was fitted on reasoning that ends where {self.settings['answer_from']} says, and a "
                "function is not saved. Give it again, as the setting `answer_from`."
            )
        return super()._reader(model)

    def _result(
        self,
        model: Model,
        prompts: list[Tokenized],
        examples: list[Example],
        trajectories: list[Any],
        first_read: list[int],
        **more: Any,
    ) -> ProbeResult:
        pairs = list(map(series, trajectories, [example.spans for example in examples], first_read))
        features = TrajectoryFeatures(self.settings["features"], self.settings["resample"]).transform(pairs)
        arrays = {k.removeprefix(_CLASSIFIER): t.numpy() for k, t in self.tensors.items() if k.startswith(_CLASSIFIER)}
        scores = apply_arrays(self.settings["classifier"], arrays, features).tolist()
        outcomes = [score if len(c) else None for score, (_, c) in zip(scores, pairs, strict=True)]
        return super()._result(model, prompts, examples, trajectories, first_read, outcomes=outcomes, **more)


def _early_warning(by_tokens: Sequence[Mapping[str, Any]], by_share: Sequence[Mapping[str, Any]]) -> list[Block]:
    blocks: list[Block] = []
    if len(by_tokens) > 1:
        x = [point["tokens"] for point in by_tokens]
        names = {
            "trajectory": "the trajectory",
            "static": "the static probe",
            "tfidf": "TF-IDF",
            "length": "length alone",
        }
        curves = [
            estimates_curve(name, x, [point[key] for point in by_tokens], control=key in ("tfidf", "length"))
            for key, name in names.items()
        ]
        blocks.append(Curves(curves, "tokens of reasoning seen", "test AUROC", "Early warning", log_x=True))
    rows = [
        [
            f"{point['tokens']} tokens" if "tokens" in point else f"{point['percent']}%",
            percent(point.get("still_reasoning")),
            *(with_interval(point[key]) for key in ("trajectory", "static")),
            with_interval(point["gain"], "+.2f"),
            *(number(point[key]["value"]) for key in ("tfidf", "length")),
        ]
        for point in (*by_tokens, *by_share)
    ]
    columns = ["cut at", "cut short", "trajectory", "static", "gain", "TF-IDF", "length"]
    caption = "Only a cut at a count of tokens could be made live: a percentage needs the final length."
    return [*blocks, Table(columns, rows, "AUROC with the reasoning cut", caption)] if rows else blocks
