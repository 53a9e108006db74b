"""The findings of faithfulness: one circuit beside random ones, or a ranking's curves with CPR and CMD."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.edges.ablation_runs import AblationFindings
from interp.analyzers.edges.scores import CircuitScore
from interp.errors import counted
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, number, with_interval
from interp.stats import Controlled, Estimate, estimate_columns

_ORDERS = {"importance": "by signed score", "magnitude": "by absolute score", "control": "random"}
_INTERVALS = "Intervals are 95%: over prompts for the circuit, and over the draws for random ones."
_LISTED_MEMBERS = 500
_LEFT_ALONE = {"head": "; MLPs are left alone", "feature": "; the SAE's error is left alone"}
_LEFT_ALONE |= dict.fromkeys(("MLP", "neuron"), "; heads are left alone")


@dataclass(frozen=True, kw_only=True)
class FaithfulnessRun(AblationFindings):
    """What was scored, whether one circuit or a ranking."""

    unit: str
    """`edge`, `head`, `MLP`, `neuron` or `feature`; or `unit`, with several `kinds` of them."""
    kinds: list[str] | None = None
    total: int
    """How many such parts the model has."""
    source: dict[str, Any] | None
    """The analyzer, settings and model of the result that the circuit came from."""
    overlap: int | None
    """How many of the prompts the circuit was found on; None if it does not say."""


@dataclass(frozen=True, kw_only=True)
class CircuitFindings(FaithfulnessRun, CircuitScore):
    members: list[str]
    control: CircuitScore


@dataclass(frozen=True, kw_only=True)
class RankingFindings(FaithfulnessRun):
    curves: dict[str, list[CircuitScore]]
    """By `importance`, by `magnitude`, and the random `control`."""
    cpr: Controlled | None
    cmd: Controlled | None


class FaithfulnessResult(Result[RankingFindings | CircuitFindings]):
    """One circuit has `faithfulness`, `ratio` and `control`. A ranking has `curves`, `cpr` and `cmd`."""

    def records(self) -> list[dict[str, Any]]:
        """One row for each circuit, with the random ones of a size as one."""
        if isinstance(found := self.found, RankingFindings):
            return [
                {"circuit": order, "share": point.share, "size": point.size, **_columns(point)}
                for order, curve in found.curves.items()
                for point in curve
            ]
        return [
            {"circuit": name, "knockout": self.settings["knockout"], "size": found.size, **_columns(score)}
            for name, score in (("given", found), ("control", found.control))
        ]

    def findings(self) -> list[Block]:
        found, unit = self.found, self.found.unit
        summary = (
            f"Every {' and '.join(found.kinds or [unit])} "
            f"{'in' if self.settings['knockout'] else 'outside'} the circuit is "
            f"{found.replaced_by(self.settings['replacement'])}{_LEFT_ALONE.get(unit, '')}. "
            f"On {counted(len(self.prompts), 'prompt')} the mean {self._metric} is {number(found.full, '+.3g')} for "
            f"the whole model and {number(found.empty, '+.3g')} with no {unit}."
        )
        if found.overlap == 0:
            summary += " The prompts are held out: the circuit was found on none of them."
        elif found.overlap is None:
            summary += " The circuit does not say which prompts it was found on; these should be others."
        shown = self._ranking(found) if isinstance(found, RankingFindings) else self._single(found)
        verdict = self._verdict().showing(*(block for block in shown if isinstance(block, Curves)))
        return [verdict, Note(summary), *shown, *show_dropped(found.dropped)]

    @property
    def _metric(self) -> str:
        return metric_label(self.settings["metric"])

    def _verdict(self) -> Verdict:
        if (found := self.found).overlap:
            return Verdict(None, "The circuit was found on some of these prompts, and random ones were not.")
        ours = found.cpr if isinstance(found, RankingFindings) else found.faithfulness
        if ours is None or (ours.low is None and len(self.prompts) > 1):
            return Verdict(None, "The whole model is not shown to score differently from the empty circuit.")
        if isinstance(found, RankingFindings):
            beaten = {
                "random rankings, by CPR": ours.clears(found.cpr and found.cpr.control),
                "random rankings, by CMD": found.cmd is not None and found.cmd.is_under(found.cmd.control),
            }
            controls = {"random rankings": found.cpr and found.cpr.control}
            return Verdict.over("the ranking", beaten).comparing("CPR", {"this ranking": ours}, controls)
        random = found.control.faithfulness
        if self.settings["knockout"]:
            verdict = Verdict.over("ablating the circuit", {"ablating random ones of its size": ours.is_under(random)})
            controls = {"random ones of its size": random}
            return verdict.comparing(
                "The faithfulness left after ablating", {"the circuit": ours}, controls, ".2f", True
            )
        verdict = Verdict.over("the circuit", {"random circuits of its size": ours.clears(random)})
        return verdict.comparing("Faithfulness", {"the circuit": ours}, {"random circuits of its size": random})

    def _single(self, found: CircuitFindings) -> list[Block]:
        members, knockout = found.members, self.settings["knockout"]
        rows = [
            {
                "": f"{'without ' * knockout}{name}",
                self._metric: number(score.value, "+.3g"),
                "faithfulness": with_interval(score.faithfulness),
                "ratio": with_interval(score.ratio),
            }
            for name, score in (("the circuit", found), (f"{_draws(found.control)} random circuits", found.control))
        ]
        title = f"{found.size:,} of {found.total:,} {found.unit}s"
        title += f" ({found.kept:,} on a route to the logits)" if found.kept != found.size and not knockout else ""
        run = "rest" if knockout else "circuit"
        caption = f"Faithfulness is ({run} - empty) / (model - empty); the ratio is {run} / model. {_INTERVALS}"
        if knockout:
            caption = f"What the rest keeps of the behaviour: the less, the more it needs the circuit. {caption}"
        listed = ", ".join(members[:_LISTED_MEMBERS]) + (", ..." if len(members) > _LISTED_MEMBERS else "")
        return [Table.of(rows, title, caption), Fold("The circuit", [Note(listed)])]

    def _ranking(self, found: RankingFindings) -> list[Block]:
        units, normalised = f"{found.unit}s", found.cpr is not None
        label, points = "faithfulness" if normalised else self._metric, found.curves["importance"]
        shares = [100 * (point.share or 0) for point in points]
        figures = {
            name: [p.faithfulness if normalised else Estimate(p.value, None, None) for p in found.curves[order]]
            for order, name in _ORDERS.items()
        }
        rows = [
            {"share": f"{shares[i]:g}%", units: f"{point.size:,}"}
            | {
                name: with_interval(figures[name][i]) if normalised else number(found.curves[order][i].value)
                for order, name in _ORDERS.items()
            }
            for i, point in enumerate(points)
        ]
        caption = f"By signed score, {units} that oppose the behaviour come last, so a circuit can beat the model."
        if found.unit == "edge":
            caption += " Edges on no route from the input to the logits are dropped after counting."
        table = Table.of(rows, f"{label[0].upper()}{label[1:]} at each size", f"{caption} {_INTERVALS}")
        curves = [Curve.of(name, shares, own, control=name == "random") for name, own in figures.items()]
        return [*([_areas(found)] if normalised else []), Curves(curves, f"{units} kept (%)", label, log_x=True), table]


def _areas(found: RankingFindings) -> Table:
    random = f"{_draws(found.curves['control'][0])} random rankings"
    rows = [
        {"": name, "this ranking": with_interval(area, ".3f"), random: with_interval(area.control, ".3f")}
        for name, area in (("CPR (higher is better)", found.cpr), ("CMD (lower is better)", found.cmd))
        if area
    ]
    caption = (
        "CPR is the area under the curve by signed score, and CMD that between 1 and the curve by absolute score. "
        "Their axis is linear, so shares of 10% and more carry 90% of the area: read the curves too."
    )
    return Table.of(rows, caption=caption)


def _draws(control: CircuitScore) -> int:
    return 0 if control.values is None else len(control.values)


def _columns(score: CircuitScore) -> dict[str, Any]:
    estimates = estimate_columns("faithfulness", score.faithfulness) | estimate_columns("ratio", score.ratio)
    return {"kept": score.kept, "value": score.value, **estimates}
