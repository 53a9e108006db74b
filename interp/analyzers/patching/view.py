"""A sweep as what was done, a heat map, and the largest effects with their intervals."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.means import mean_label
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.patching.effects import PatchingFindings, PromptPatchingFindings
from interp.report import Block, Fold, Heatmap, Note, Table, Verdict, as_head, between, number, quoted
from interp.stats import Floats, Interval

_LARGEST = 10
_MOST_COLUMNS = 128
SITE_AXES = ("layer", "site", "head", "expert", "neuron", "feature")


class PatchingResult(Result[PromptPatchingFindings | PatchingFindings]):
    """`values`, `changes` and `effects` are nested lists whose dimensions `axes` names and `labels` spells out."""

    def records(self) -> list[dict[str, Any]]:
        found = self.found
        columns = {"value": found.values, "change": found.changes, "effect": found.effects}
        for name, interval in (("change", found.changes_interval), ("effect", found.effects_interval)):
            columns[f"{name}_low"], columns[f"{name}_high"] = (
                (interval.low, interval.high) if interval else (None, None)
            )
        return [
            {"site": self._site(cell)}
            | {axis: entry for axis, entry in zip(found.axes, cell, strict=True) if axis != "site"}
            | {name: math.nan if values is None else float(values.flat[i]) for name, values in columns.items()}
            for i, cell in enumerate(product(*(found.labels[axis] for axis in found.axes)))
        ]

    def findings(self) -> list[Block]:
        found, metric = self.found, metric_label(self.settings["metric"])
        if found.effects is None:
            name, values, interval, unit = "change", found.changes, found.changes_interval, f"change in {metric}"
        else:
            name, values, interval, unit = "effect", found.effects, found.effects_interval, f"normalised {metric}"
        maps = heatmaps(found.kind, found.labels, unit, values, interval, self._signs())
        largest = self._largest(name, values, interval)
        explained = getattr(found, "explained", None)
        baselines = describe_baselines(self.settings, len(self.prompts), found.clean, found.corrupt, explained)
        verdict = self._verdict(unit, values, largest)
        blocks: list[Block] = [verdict, Note(self._method()), Note(baselines), *maps, largest]
        if self.found.why_plain:
            blocks.append(Note(f"Each patch took a whole pass, because {self.found.why_plain}."))
        return [*blocks, *show_dropped(self.found.dropped)]

    def _verdict(self, unit: str, values: Floats, largest: Table) -> Verdict:
        """Every patch is exact, so the others are its comparison. Picking the largest is no test."""
        site, value, *ends = largest.rows[0]
        median = number(float(np.ma.median(np.ma.masked_invalid(np.abs(values)))), ".2g")
        others = f", against a median size of {median} over all {values.size:,} patches" * (values.size > 2)
        return Verdict(None, f"The largest {unit} is {value}{f' ({ends[0]})' if ends else ''}, for {site}{others}.")

    def _signs(self) -> str:
        restores = self.settings.get("direction") == "denoising"
        helps = f"{'Positive' if restores else 'Negative'} means that the part helps the answer"
        if self.found.effects is not None:
            whole = (
                "1 restores all of the gap between the two runs"
                if restores
                else "-1 loses all of the gap between the two runs"
            )
            return f"The change that one patch makes: {whole}. {helps}."
        known = self.settings["metric"] in ("logit_diff", "prob")
        return "The change that one patch makes." + f" {helps}." * known

    def _site(self, cell: Sequence[Any]) -> str:
        return sender_name(self.found.kind, self.found.axes, cell)

    def _method(self) -> str:
        settings, found = self.settings, self.found
        text = describe_patch(settings, found.kind, found.axes, found.mean_over, getattr(found, "templates", None))
        if std := getattr(found, "noise_std", None):
            text += (
                f" The corrupt run has Gaussian noise of {std:.3g} on the embeddings at {settings['noise_at']!r}; "
                f"values are means over {settings['draws']} draws."
            )
        if not found.frozen:
            return f"{text} Nothing is frozen."
        held = "Other heads and MLPs are frozen" if "mlp" in found.frozen else "Other heads are frozen and MLPs respond"
        return f"{text} {held}; only what then arrives at {_listed(settings['receivers'])} is changed."

    def _largest(self, name: str, values: Floats, interval: Interval | None) -> Table:
        axes = self.found.axes
        spec = "+.3f" if np.nanmax(np.abs(values), initial=1.0 if np.isnan(values).all() else 0.0) >= 0.02 else "+.2e"
        rows = []
        for flat in np.argsort(-np.abs(values), axis=None, kind="stable")[:_LARGEST]:
            index: Any = np.unravel_index(flat, values.shape)
            cell = [self.found.labels[axis][i] for axis, i in zip(axes, index, strict=True)]
            place = "" if axes[-1] in SITE_AXES else f" at {'position ' * str(cell[-1]).isdigit()}{cell[-1]}"
            ends = between(interval.low[index], interval.high[index], spec) if interval else None
            rows.append(
                {"patched": as_head(self._site(cell)) + place, name: number(values[index], spec), "95% interval": ends}
            )
        caption = "Intervals come from resampling the prompts, and are not corrected for picking the largest."
        return Table.of(rows, "Largest", caption if interval else "")


class KnockoutResult(PatchingResult):
    """A sweep whose cells are the middle layers of windows, and perhaps the keys that were hidden."""

    def _site(self, cell: Sequence[Any]) -> str:
        return f"layer {cell[0]}"

    def _method(self) -> str:
        settings = self.settings
        keys = f"one {settings['by']} at a time" if settings["by"] else _listed(settings["keys"])
        asking = "The last token" if settings["at"] == -1 else f"The tokens at {_listed(settings['at'])}"
        layers = "one layer" if settings["window"] == 1 else f"the {settings['window']} layers around each"
        return f"{asking} may not attend to {keys}, in any head of {layers}."


def sender_name(kind: str, axes: Sequence[str], cell: Sequence[Any]) -> str:
    """The sender of a cell, as an edit would name it."""
    entries = [str(entry) for axis, entry in zip(axes, cell, strict=False) if axis in SITE_AXES]
    return ".".join([kind, *entries] if axes[0] == "layer" else entries)


def describe_patch(
    settings: Mapping[str, Any], kind: str, axes: list[str], mean_over: list[str], templates: list[int] | None = None
) -> str:
    named = {"z": "head's output", "mlp_out": "MLP's output", "expert_out": "expert's weighted output"}
    sender = "neuron" if "neuron" in axes else named.get(kind, _listed(settings["site"]) if kind != "site" else "site")
    run, other = ("corrupt", "clean") if settings["direction"] == "denoising" else ("clean", "corrupt")
    values = {"mean": mean_label(mean_over, templates), "zero": "zero"}
    place = f"one {settings['by']} at a time" if settings["by"] else "at all positions"
    place = place if settings["by"] or settings["at"] is None else f"at {settings['at']!r}"
    place += f", in the {settings['window']} layers around it" if settings.get("window", 1) > 1 else ""
    if source := settings.get("source"):
        name = source["name"] if isinstance(source, dict) and "name" in source else source
        return f"Each {sender} is set to its value in the source, {str(name)[:80]}, {place}."
    value = values.get(settings["replacement"], f"its value in the {other} run")
    return f"{settings['direction'].capitalize()}: in the {run} run, each {sender} is set to {value}, {place}."


def describe_baselines(
    settings: Mapping[str, Any], count: int, clean: float, corrupt: float | None, explained: list[str | None] | None
) -> str:
    names, label = (
        ("source", "this model") if settings.get("source") else ("clean", "corrupt"),
        metric_label(settings["metric"]),
    )
    label = label.replace("clean", names[0])
    text = f"{label[0].upper()}{label[1:]}, {count} prompt{'s' * (count != 1)}: {names[0]} {number(clean, '.3f')}"
    text += "." if corrupt is None else f", {names[1]} {number(corrupt, '.3f')}."
    if tops := [quoted(token) for token in explained or () if token is not None]:
        text += f" No answer was given, so the top prediction is explained: {', '.join(tops[:5])}"
        text += ", ..." if tops[5:] else "."
    return text


def heatmaps(
    kind: str,
    labels: Mapping[str, list[Any]],
    unit: str,
    values: Floats,
    interval: Interval | None = None,
    caption: str = "",
) -> list[Block]:
    """Thousands of neurons or features are too many to draw, so each cell then holds the largest of its own."""
    axes, title = list(labels), f"{unit[0].upper()}{unit[1:]}"
    grids = np.array([values, *((interval.low, interval.high) if interval else ())])
    if len(axes) > 1 and len(labels[axes[1]]) > _MOST_COLUMNS and axes[1] in SITE_AXES:
        largest = np.nan_to_num(np.abs(values)).argmax(1, keepdims=True)
        grids, title = np.take_along_axis(grids, largest[None], 2)[:, :, 0], f"{title}: the largest {axes.pop(1)}"
    limit = float(np.nanmax(np.abs(grids[0]), initial=0.0)) or None

    def heatmap(own: NDArray[np.float64], name: str) -> Heatmap:
        rows, columns = ([kind], labels[axes[0]]) if len(axes) == 1 else (labels[axes[0]], labels[axes[1]])
        corner, ends = "\\".join(["site", *axes[:2]][-2:]), Interval(*own[1:]) if interval else None
        return Heatmap(own[0], rows, columns, corner, name, caption, None, limit, ends, unit)

    if len(axes) < 3:
        return [heatmap(grids[:, None] if len(axes) == 1 else grids, title)]
    strongest = int(np.nan_to_num(np.abs(grids[0])).max((0, 1)).argmax())
    maps = [heatmap(grids[..., i], f"{title}, at {place}") for i, place in enumerate(labels[axes[2]])]
    return [maps[strongest], Fold(f"Every {axes[2]}", maps)]


def _listed(names: Any) -> str:
    return ", ".join(map(str, names)) if isinstance(names, list) else str(names)
