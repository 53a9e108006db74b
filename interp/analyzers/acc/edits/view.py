"""The effects of changing signals, each beside its random ones."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.traced import Details
from interp.analyzers.acc.view import CircuitsFindings, CircuitsResult
from interp.errors import counted
from interp.report import Block, Fold, Table, Verdict, number, with_interval
from interp.stats import Estimate
from interp.store import Omittable

_LISTED, _FOLDED = 16, 500
_METRICS = {"logit_diff": "logit difference", "log_prob": "log-probability"}


@dataclass(frozen=True)
class Readings:
    """One figure before a change, after it, and under each random signal instead."""

    before: float
    after: float
    control: list[float]


@dataclass(frozen=True)
class SignalTrial:
    """The effects of changing some edges into one firing."""

    prompt: int
    node: int | None
    edges: list[int]
    attention: Readings
    answer: Readings
    metric: str
    """That of the answer."""


@dataclass(frozen=True)
class MeanChange:
    """The mean change over the trials, with the signals changed and with random ones."""

    signal: Estimate
    control: Estimate


@dataclass(frozen=True)
class TrialSummary:
    """A trial beats its random signals if it moves attention further in the direction of `scale`."""

    beats_mean: Estimate
    beats_all: Estimate
    attention: MeanChange
    answer: Omittable[MeanChange] = None
    """Only if all the trials have one metric."""


@dataclass(frozen=True)
class SignalEditsFindings(CircuitsFindings):
    trials: list[SignalTrial]
    summary: TrialSummary | None


class SignalEditsResult(CircuitsResult[SignalEditsFindings]):
    """Each trial has `attention` and `answer`, as `before`, `after` and `control`: under each random signal."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": trial.prompt, "node": trial.node, "edges": trial.edges, "metric": trial.metric}
            | {"attention_before": trial.attention.before, "attention_after": trial.attention.after}
            | {"answer_before": trial.answer.before, "answer_after": trial.answer.after}
            | {"attention_control": fmean(trial.attention.control), "answer_control": fmean(trial.answer.control)}
            for trial in self.found.trials
        ]

    def findings(self) -> list[Block]:
        trials, summary = self.found.trials, self.found.summary
        if summary is None:
            return self._no_signal("change")
        settings, count = self.settings, len(trials)
        mean, every = round(summary.beats_mean.value * count), round(summary.beats_all.value * count)
        text = (
            f"{self._action()}, the signals of {mean} of {counted(count, settings['unit'])} "
            f"{'lower' if settings['scale'] < 0 else 'raise'} attention more than random signals of the same size do "
            f"on average: {with_interval(summary.beats_mean, '.0%')}. {every} beat every one of their "
            f"{settings['controls']} random signals."
        )
        rows = [
            {
                "mean change in": name,
                "signal": with_interval(one.signal, "+.3f"),
                "random": with_interval(one.control, "+.3f"),
            }
            for name, one in (("attention", summary.attention), (_METRICS[trials[0].metric], summary.answer))
            if one
        ]
        caption = "95% intervals over the trials or, where that is wider, over their prompts."
        blocks: list[Block] = [
            Verdict(summary.beats_mean.at_least > 0.5, text).comparing(
                "The mean change in attention",
                {"the circuit's signals": summary.attention.signal},
                {"random ones of the same size": summary.attention.control},
                "+.3f",
            ),
            Table.of(rows, caption=caption),
        ]
        blocks.append(self._table(trials[:_LISTED]))
        if rest := trials[_LISTED:_FOLDED]:
            blocks.append(Fold(f"{len(rest)} more of the {count}", [self._table(rest)]))
        return [*blocks, *self._explorer()]

    def _action(self) -> str:
        scale = self.settings["scale"]
        return f"{'Ablated' if scale == -1 else f'Added {scale:g} times'} {self.settings['scope']}ly"

    def _table(self, trials: list[SignalTrial]) -> Table:
        circuits = {prompt: self.circuit(prompt) for prompt in {trial.prompt for trial in trials}}
        rows = []
        for trial in trials:
            circuit, edges = circuits[trial.prompt], trial.edges
            edge, target = circuit.graph.edges[edges[0]], circuit.node_name(trial.node)
            if self.settings["unit"] != "firing":
                target = f"{SIDE_NAMES[edge.side]} of {target}"
            one = self.settings["unit"] == "edge"
            what = f"edge {edges[0]}: {circuit.node_name(edge.upstream)}" if one else f"{len(edges)} edges"
            what = f"prompt {trial.prompt}, {what}" if len(self.prompts) > 1 else what
            rows.append([[what, f"into {target}"], *_cells(trial.attention), *_cells(trial.answer)])
        metrics = " or ".join(sorted({_METRICS[trial.metric] for trial in trials}))
        caption = (
            f"The answer is scored by its {metrics}. Random: the mean of "
            f"{counted(self.settings['controls'], 'signal')}."
        )
        columns = [name for what in ("attention", "answer") for name in (f"{what} before", "after", "random")]
        return Table(["signal", *columns], rows, caption=caption)

    def _details(self, prompt: int) -> Details:
        told = "{} to {} (random: {})".format
        return {
            trial.edges[0]: [
                (f"{self._action()}: attention", told(*_cells(trial.attention))),
                (_METRICS[trial.metric], told(*_cells(trial.answer))),
            ]
            for trial in self.found.trials
            if trial.prompt == prompt and self.settings["unit"] == "edge"
        }


def _cells(reading: Readings) -> list[str]:
    return [number(value) for value in (reading.before, reading.after, fmean(reading.control))]
