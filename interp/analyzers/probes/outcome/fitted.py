"""A fitted outcome classifier, and its prediction for new reasoning."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.probes.data.examples import Example
from interp.analyzers.probes.data.transcripts import Transcriber
from interp.analyzers.probes.evaluation.trajectory_features import TrajectoryFeatures
from interp.analyzers.probes.outcome.classifiers import apply_arrays
from interp.analyzers.probes.outcome.view import OutcomeFindings, outcome_report
from interp.analyzers.probes.probe.fitted import FittedProbe
from interp.analyzers.probes.probe.readouts import series
from interp.analyzers.probes.probe.view import ProbeResult
from interp.engine import Model, Tokenized
from interp.errors import InterpError
from interp.report import Block

_CLASSIFIER = "classifier."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedOutcome(FittedProbe[OutcomeFindings]):
    """An outcome classifier with its probe, which traces and monitors as that does.

    Its results add `outcomes`: each prompt's score for the positive class, or None where there is no reasoning.
    """

    def findings(self) -> list[Block]:
        return outcome_report(self)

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
