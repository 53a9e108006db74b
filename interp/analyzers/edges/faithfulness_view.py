"""A circuit's faithfulness beside random circuits; for a ranking, its curves with CPR and CMD."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.edges.wording import between, dropped_rows, replacement_label
from interp.analyzers.metrics import metric_label
from interp.analyzers.result import Result
from interp.report import Block, Curve, Curves, Fold, Note, Table, number

_ORDERS = {"importance": "by importance", "magnitude": "by magnitude", "random": "random"}
_INTERVALS = "Intervals are 95%: over prompts for the circuit, and over the draws for random ones."
_LISTED_MEMBERS = 500


class FaithfulnessResult(Result):
    """One circuit has `faithfulness`, `ratio` and `control`. A ranking has `curves`, `cpr` and `cmd`."""

    def records(self) -> list[dict[str, Any]]:
        """One row for each circuit, with the random ones of a size as one."""
        if "curves" in self.data:
            return [_record(order, point) for order, curve in self["curves"].items() for point in curve]
        return [_record("given", self.data), _record("random", {"size": self["size"], **self["control"]})]

    def findings(self) -> list[Block]:
        unit, metric = self["unit"], metric_label(self.settings["metric"])
        summary = (
            f"Every {unit} outside the circuit is {replacement_label(self)}"
            f"{'; MLPs are left alone' if unit == 'head' else ''}. On {len(self.prompts)} prompt(s) the mean {metric} "
            f"is {number(self['full'], '+.3g')} for the whole model and {number(self['empty'], '+.3g')} with no {unit}."
        )
        if self["overlap"] == 0:
            summary += " The prompts are held out: the circuit was found on none of them."
        elif self["overlap"] is None:
            summary += " The circuit does not say which prompts it was found on; these should be others."
        shown = self._ranking() if "curves" in self.data else self._single(metric)
        return [Note(summary), *shown, *dropped_rows(self)]

    def _single(self, metric: str) -> list[Block]:
        control, members = self["control"], self["members"]
        rows = [
            [name, number(row["value"], "+.3g"), _with_interval(row, "faithfulness"), _with_interval(row, "ratio")]
            for name, row in (("circuit", self.data), (f"{len(control['values'])} random", control))
        ]
        title = f"{self['size']:,} of {self['total']:,} {self['unit']}s"
        title += f" ({self['kept']:,} on a route to the logits)" if self["kept"] != self["size"] else ""
        caption = f"Faithfulness is (circuit - empty) / (model - empty); the ratio is circuit / model. {_INTERVALS}"
        listed = ", ".join(members[:_LISTED_MEMBERS]) + (", ..." if len(members) > _LISTED_MEMBERS else "")
        return [Table(["", metric, "faithfulness", "ratio"], rows, title, caption), Fold("The circuit", [Note(listed)])]

    def _ranking(self) -> list[Block]:
        curves, units, defined = self["curves"], f"{self['unit']}s", self["cpr"] is not None
        key = "faithfulness" if defined else "value"
        label = "faithfulness" if defined else metric_label(self.settings["metric"])
        rows = [
            [f"{points[0]['share'] * 100:g}%", f"{points[0]['size']:,}", *(_with_interval(p, key) for p in points)]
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
                _with_interval(self[key], "value", "interval", ".3f"),
                _with_interval(self[key], "control", spec=".3f"),
            ]
            for key, name in (("cpr", "CPR (higher is better)"), ("cmd", "CMD (lower is better)"))
        ]
        draws = len(self["curves"]["random"][0]["values"])
        caption = (
            "CPR is the area under the curve by importance, and CMD the area between 1 and the curve by magnitude. "
            "Their axis is linear, so shares of 10% and more carry 90% of the area: read the curves too."
        )
        return Table(["", "this ranking", f"{draws} random rankings"], rows, caption=caption)

    def _curve(self, order: str, key: str) -> Curve:
        points = self["curves"][order]
        low, high = ([(point.get(f"{key}_interval") or {}).get(end) for point in points] for end in ("low", "high"))
        x, y = [point["share"] * 100 for point in points], [point[key] for point in points]
        return Curve(_ORDERS[order], x, y, low, high, control=order == "random")


def _with_interval(row: Mapping[str, Any], key: str, interval: str = "", spec: str = ".2f") -> str:
    ends = row.get(interval or f"{key}_interval")
    return number(row[key], spec) + (f" ({between(ends, spec)})" if ends else "")


def _record(circuit: str, row: Mapping[str, Any]) -> dict[str, Any]:
    record = {"circuit": circuit, **{key: row[key] for key in ("share", "size", "kept", "value") if key in row}}
    for key in ("faithfulness", "ratio"):
        ends = row[f"{key}_interval"] or {}
        record |= {key: row[key], f"{key}_low": ends.get("low"), f"{key}_high": ends.get("high")}
    return record
