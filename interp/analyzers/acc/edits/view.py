"""The effects of changing signals, each beside its random ones."""

from statistics import fmean
from typing import Any

from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.traced import Details
from interp.analyzers.acc.view import CircuitsResult
from interp.report import Block, Fold, Note, Table, Verdict, number, with_interval

_LISTED, _FOLDED = 16, 500
_METRICS = {"logit_diff": "logit difference", "log_prob": "log-probability"}


class SignalEditsResult(CircuitsResult):
    """Each trial has `attention` and `answer`, as `before`, `after` and `control`: under each random signal."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                **{key: trial[key] for key in ("prompt", "node", "edges", "metric")},
                **{
                    f"{name}_{key}": trial[name][key] for name in ("attention", "answer") for key in ("before", "after")
                },
                **{f"{name}_control": fmean(trial[name]["control"]) for name in ("attention", "answer")},
            }
            for trial in self["trials"]
        ]

    def findings(self) -> list[Block]:
        trials, summary = self["trials"], self["summary"]
        if not trials:
            notes = dict.fromkeys(note for circuit in self["circuits"] for note in circuit["notes"])
            return [
                Note(" ".join(["No edge leads into a head, so there is no signal to change.", *notes]), caution=True)
            ]
        settings, count = self.settings, len(trials)
        mean, every = (round(summary[key]["value"] * count) for key in ("beats_mean", "beats_all"))
        text = (
            f"{self._action()}, the signals of {mean} of {count} {settings['unit']}s "
            f"{'lower' if settings['scale'] < 0 else 'raise'} attention more than random signals of the same size do "
            f"on average: {with_interval(summary['beats_mean'], '.0%')}. {every} beat every one of their "
            f"{settings['controls']} random signals."
        )
        names = {"attention": "attention", "answer": _METRICS[trials[0]["metric"]]}
        rows = [
            [label, *(with_interval(summary[name][key], "+.3f") for key in ("signal", "control"))]
            for name, label in names.items()
            if name in summary
        ]
        caption = "95% intervals over the trials or, where that is wider, over their prompts."
        blocks: list[Block] = [
            Verdict(summary["beats_mean"]["low"] > 0.5, text),
            Table(["mean change in", "signal", "random"], rows, caption=caption),
        ]
        blocks.append(self._table(trials[:_LISTED]))
        if rest := trials[_LISTED:_FOLDED]:
            blocks.append(Fold(f"{len(rest)} more of the {count}", [self._table(rest)]))
        return [*blocks, *self._explorer()]

    def _action(self) -> str:
        scale = self.settings["scale"]
        return f"{'Ablated' if scale == -1 else f'Added {scale:g} times'} {self.settings['scope']}ly"

    def _table(self, trials: list[dict[str, Any]]) -> Table:
        circuits = {prompt: self.circuit(prompt) for prompt in {trial["prompt"] for trial in trials}}
        rows = []
        for trial in trials:
            circuit, edges = circuits[trial["prompt"]], trial["edges"]
            edge, target = circuit.edges[edges[0]], circuit.node_name(trial["node"])
            if self.settings["unit"] != "firing":
                target = f"{SIDE_NAMES[edge['side']]} of {target}"
            one = self.settings["unit"] == "edge"
            what = f"edge {edges[0]}: {circuit.node_name(edge['upstream'])}" if one else f"{len(edges)} edges"
            what = f"prompt {trial['prompt']}, {what}" if len(self.prompts) > 1 else what
            cells = [cell for name in ("attention", "answer") for cell in _cells(trial[name])]
            rows.append([[what, f"into {target}"], *cells])
        metrics = " or ".join(sorted({_METRICS[trial["metric"]] for trial in trials}))
        caption = f"The answer is scored by its {metrics}. Random: the mean of {self.settings['controls']} signals."
        columns = [name for what in ("attention", "answer") for name in (f"{what} before", "after", "random")]
        return Table(["signal", *columns], rows, caption=caption)

    def _details(self, prompt: int) -> Details:
        if self.settings["unit"] != "edge":
            return {}
        return {
            trial["edges"][0]: [
                (label, "{} to {} (random: {})".format(*_cells(trial[name])))
                for name, label in (
                    ("attention", f"{self._action()}: attention"),
                    ("answer", _METRICS[trial["metric"]]),
                )
            ]
            for trial in self["trials"]
            if trial["prompt"] == prompt
        }


def _cells(reading: dict[str, Any]) -> list[str]:
    return [number(value) for value in (reading["before"], reading["after"], fmean(reading["control"]))]
