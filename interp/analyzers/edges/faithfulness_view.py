"""A circuit's faithfulness beside random circuits; for a ranking, its curves with CPR and CMD."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.edges.replacements import replacement_label
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, number, with_interval
from interp.stats import clears

_ORDERS = {"importance": "by importance", "magnitude": "by magnitude", "control": "random"}
_INTERVALS = "Intervals are 95%: over prompts for the circuit, and over the draws for random ones."
_LISTED_MEMBERS = 500


class FaithfulnessResult(Result):
    """One circuit has `faithfulness`, `ratio` and `control`. A ranking has `curves`, `cpr` and `cmd`."""

    def records(self) -> list[dict[str, Any]]:
        """One row for each circuit, with the random ones of a size as one."""
        if "curves" in self.data:
            return [_record(order, point) for order, curve in self["curves"].items() for point in curve]
        rows = [_record("given", self.data), _record("control", {"size": self["size"], **self["control"]})]
        return [{"circuit": row["circuit"], "knockout": self.settings["knockout"], **row} for row in rows]

    def findings(self) -> list[Block]:
        unit, metric = self["unit"], metric_label(self.settings["metric"])
        summary = (
            f"Every {unit} {'in' if self.settings['knockout'] else 'outside'} the circuit is {replacement_label(self)}"
            f"{'; MLPs are left alone' if unit == 'head' else ''}. On {len(self.prompts)} prompt(s) the mean {metric} "
            f"is {number(self['full'], '+.3g')} for the whole model and {number(self['empty'], '+.3g')} with no {unit}."
        )
        if self["overlap"] == 0:
            summary += " The prompts are held out: the circuit was found on none of them."
        elif self["overlap"] is None:
            summary += " The circuit does not say which prompts it was found on; these should be others."
        shown = self._ranking() if "curves" in self.data else self._single(metric)
        return [self._verdict(), Note(summary), *shown, *show_dropped(self["dropped"])]

    def _verdict(self) -> Verdict:
        if self["overlap"]:
            return Verdict(None, "The circuit was found on some of these prompts, and random ones were not.")
        figure = self["cpr"] if "curves" in self.data else self["faithfulness"]
        if figure is None or (figure["low"] is None and len(self.prompts) > 1):
            return Verdict(None, "The whole model is not shown to score differently from the empty circuit.")
        if "curves" in self.data:
            cpr, cmd = self["cpr"], self["cmd"]
            beaten = {
                "random rankings, by CPR": clears(cpr, cpr["control"]),
                "random rankings, by CMD": clears(cmd["control"], cmd),
            }
            return Verdict.over("the ranking", beaten)
        ours, random = self["faithfulness"], self["control"]["faithfulness"]
        if self.settings["knockout"]:
            return Verdict.over("ablating the circuit", {"ablating random ones of its size": clears(random, ours)})
        return Verdict.over("the circuit", {"random circuits of its size": clears(ours, random)})

    def _single(self, metric: str) -> list[Block]:
        control, members, knockout = self["control"], self["members"], self.settings["knockout"]
        names = [
            f"{'without ' * knockout}{name}" for name in ("the circuit", f"{len(control['values'])} random circuits")
        ]
        rows = [
            [name, number(row["value"], "+.3g"), with_interval(row["faithfulness"]), with_interval(row["ratio"])]
            for name, row in zip(names, (self.data, control), strict=True)
        ]
        title = f"{self['size']:,} of {self['total']:,} {self['unit']}s"
        title += (
            f" ({self['kept']:,} on a route to the logits)" if self["kept"] != self["size"] and not knockout else ""
        )
        run = "rest" if knockout else "circuit"
        caption = f"Faithfulness is ({run} - empty) / (model - empty); the ratio is {run} / model. {_INTERVALS}"
        if knockout:
            caption = f"What the rest keeps of the behaviour: the less, the more it needs the circuit. {caption}"
        listed = ", ".join(members[:_LISTED_MEMBERS]) + (", ..." if len(members) > _LISTED_MEMBERS else "")
        return [Table(["", metric, "faithfulness", "ratio"], rows, title, caption), Fold("The circuit", [Note(listed)])]

    def _ranking(self) -> list[Block]:
        curves, units, defined = self["curves"], f"{self['unit']}s", self["cpr"] is not None
        key = "faithfulness" if defined else "value"
        label = "faithfulness" if defined else metric_label(self.settings["metric"])
        rows = [
            [f"{points[0]['share'] * 100:g}%", f"{points[0]['size']:,}", *(_cell(point, key) for point in points)]
            for points in zip(*(curves[order] for order in _ORDERS), strict=True)
        ]
        caption = f"By importance, {units} that oppose the behaviour come last, so a circuit can beat the model."
        if self["unit"] == "edge":
            caption += " Edges on no route from the input to the logits are dropped after counting."
        title = f"{label[0].upper()}{label[1:]} at each size"
        table = Table(["share", units, *_ORDERS.values()], rows, title, f"{caption} {_INTERVALS}")
        plot = Curves([self._curve(order, key) for order in _ORDERS], f"{units} kept (%)", label, log_x=True)
        return [*([self._areas()] if defined else []), plot, table]

    def _areas(self) -> Table:
        rows = [
            [
                name,
                with_interval(self[key], ".3f"),
                with_interval(self[key]["control"], ".3f"),
            ]
            for key, name in (("cpr", "CPR (higher is better)"), ("cmd", "CMD (lower is better)"))
        ]
        draws = len(self["curves"]["control"][0]["values"])
        caption = (
            "CPR is the area under the curve by importance, and CMD the area between 1 and the curve by magnitude. "
            "Their axis is linear, so shares of 10% and more carry 90% of the area: read the curves too."
        )
        return Table(["", "this ranking", f"{draws} random rankings"], rows, caption=caption)

    def _curve(self, order: str, key: str) -> Curve:
        points = self["curves"][order]
        figures = [{"value": point[key]} if key == "value" else point[key] for point in points]
        y, low, high = ([figure.get(part) for figure in figures] for part in ("value", "low", "high"))
        return Curve(_ORDERS[order], [point["share"] * 100 for point in points], y, low, high, order == "control")


def _cell(point: Mapping[str, Any], key: str) -> str:
    return number(point[key]) if key == "value" else with_interval(point[key])


def _record(circuit: str, row: Mapping[str, Any]) -> dict[str, Any]:
    record = {"circuit": circuit, **{key: row[key] for key in ("share", "size", "kept", "value") if key in row}}
    for key in ("faithfulness", "ratio"):
        figure = row[key] or {}
        record |= {key: figure.get("value"), f"{key}_low": figure.get("low"), f"{key}_high": figure.get("high")}
    return record
