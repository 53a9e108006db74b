"""A sweep as what was done, a heat map, and the largest effects with their intervals."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.means import mean_label
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.analyzers.patching.effects import PatchingFindings, PromptPatchingFindings
from interp.report import Block, Fold, Heatmap, Note, Table, between, number
from interp.stats import Floats, Interval

_LARGEST = 10
_SITE_AXES = ("layer", "site", "head", "expert")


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
            {"site": self._site(cell), **dict(zip(found.axes, cell, strict=True))}
            | {name: math.nan if values is None else float(values.flat[i]) for name, values in columns.items()}
            for i, cell in enumerate(product(*(found.labels[axis] for axis in found.axes)))
        ]

    def findings(self) -> list[Block]:
        found, metric = self.found, metric_label(self.settings["metric"])
        if found.effects is None:
            maps = self._maps(f"Change in {metric}", found.changes)
            largest = self._largest("change", found.changes, found.changes_interval)
        else:
            maps = self._maps("Effect: the change as a share of clean minus corrupt", found.effects)
            largest = self._largest("effect", found.effects, found.effects_interval)
        blocks: list[Block] = [Note(self._method()), Note(self._baselines()), *maps, largest]
        if self.found.why_plain:
            blocks.append(Note(f"Each patch took a whole pass, because {self.found.why_plain}."))
        return [*blocks, *show_dropped(self.found.dropped)]

    def _site(self, cell: Sequence[Any]) -> str:
        """The sender of a cell, as an edit would name it."""
        entries = [str(entry) for axis, entry in zip(self.found.axes, cell, strict=True) if axis in _SITE_AXES]
        return ".".join([self.found.kind, *entries] if self.found.axes[0] == "layer" else entries)

    def _method(self) -> str:
        settings = self.settings
        sender = {
            "z": "each head's output",
            "mlp_out": "each MLP's output",
            "expert_out": "each expert's weighted output",
        }.get(self.found.kind, f"each {settings['site']}")
        run, other = ("corrupt", "clean") if settings["direction"] == "denoising" else ("clean", "corrupt")
        value = {
            "corrupt": f"its value in the {other} run",
            "mean": mean_label(self.found.mean_over, getattr(self.found, "templates", None)),
            "zero": "zero",
        }[settings["replacement"]]
        place = f"one {settings['by']} at a time" if settings["by"] else "at all positions"
        place = place if settings["by"] or settings["at"] is None else f"at {settings['at']!r}"
        text = f"{settings['direction'].capitalize()}: in the {run} run, {sender} is set to {value}, {place}."
        if not self.found.frozen:
            return f"{text} Nothing is frozen."
        held = (
            "Other heads and MLPs are frozen"
            if "mlp" in self.found.frozen
            else "Other heads are frozen and MLPs respond"
        )
        receivers = (
            settings["receivers"] if isinstance(settings["receivers"], str) else ", ".join(settings["receivers"])
        )
        return f"{text} {held}; only what then arrives at {receivers} is changed."

    def _baselines(self) -> str:
        count = len(self.prompts)
        text = f"{metric_label(self.settings['metric']).capitalize()}, {count} prompt{'s' * (count != 1)}: "
        text = text.replace("Kl", "KL") + f"clean {number(self.found.clean, '.3f')}"
        return text + ("." if self.found.corrupt is None else f", corrupt {number(self.found.corrupt, '.3f')}.")

    def _maps(self, title: str, values: Floats) -> list[Block]:
        axes, labels = self.found.axes, self.found.labels
        limit = float(np.nanmax(np.abs(values), initial=0.0)) or None

        def heatmap(grid: NDArray[np.float64], name: str) -> Heatmap:
            if len(axes) == 1:
                return Heatmap(grid, [self.found.kind], labels[axes[0]], axes[0], name, limit=limit)
            return Heatmap(grid, labels[axes[0]], labels[axes[1]], f"{axes[0]}\\{axes[1]}", name, limit=limit)

        if len(axes) < 3:
            return [heatmap(np.atleast_2d(values), title)]
        strongest = int(np.nan_to_num(np.abs(values)).max((0, 1)).argmax())
        maps = [heatmap(values[..., i], f"{title}, at {place}") for i, place in enumerate(labels[axes[2]])]
        return [maps[strongest], Fold(f"Every {axes[2]}", maps)]

    def _largest(self, name: str, values: Floats, interval: Interval | None) -> Table:
        axes = self.found.axes
        spec = "+.3f" if np.nanmax(np.abs(values), initial=1.0 if np.isnan(values).all() else 0.0) >= 0.02 else "+.2e"
        rows = []
        for flat in np.argsort(-np.abs(values), axis=None, kind="stable")[:_LARGEST]:
            index: Any = np.unravel_index(flat, values.shape)
            cell = [self.found.labels[axis][i] for axis, i in zip(axes, index, strict=True)]
            place = "" if axes[-1] in _SITE_AXES else f" at {cell[-1]}"
            ends = between(interval.low[index], interval.high[index], spec) if interval else None
            rows.append({"patched": self._site(cell) + place, name: number(values[index], spec), "95% interval": ends})
        median = number(float(np.ma.median(np.ma.masked_invalid(np.abs(values)))), spec[1:])
        caption = f"For comparison, the median size over all {values.size} patches is {median}. " * (
            values.size > _LARGEST
        )
        if interval:
            caption += "Intervals come from resampling the prompts, and are not corrected for picking the largest."
        return Table.of(rows, "Largest", caption.strip())
