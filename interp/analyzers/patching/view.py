"""A sweep as what was done, a heat map, and the largest effects with their intervals."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.means import mean_label
from interp.analyzers.counterfactual.metrics import metric_label
from interp.analyzers.counterfactual.pairs import show_dropped
from interp.report import Block, Fold, Heatmap, Note, Table, number

_LARGEST = 10
_SITE_AXES = ("layer", "site", "head")


class PatchingResult(Result):
    """`values`, `changes` and `effects` are nested lists whose dimensions `axes` names and `labels` spells out."""

    def records(self) -> list[dict[str, Any]]:
        columns = {"value": self["values"], "change": self["changes"], "effect": self["effects"]}
        for name in ("change", "effect"):
            columns |= {f"{name}_{end}": (self[f"{name}s_interval"] or {}).get(end) for end in ("low", "high")}
        cells = list(product(*(self["labels"][axis] for axis in self["axes"])))
        flat = {
            name: np.broadcast_to(np.array(values, dtype=float).ravel(), len(cells)) for name, values in columns.items()
        }
        return [
            {"site": self._site(cell), **dict(zip(self["axes"], cell, strict=True))}
            | {name: float(values[i]) for name, values in flat.items()}
            for i, cell in enumerate(cells)
        ]

    def findings(self) -> list[Block]:
        shown = "changes" if self["effects"] is None else "effects"
        values = np.array(self[shown], dtype=float)
        blocks: list[Block] = [
            Note(self._method()),
            Note(self._baselines()),
            *self._maps(shown, values),
            self._largest(shown, values),
        ]
        if self["why_plain"]:
            blocks.append(Note(f"Each patch took a whole pass, because {self['why_plain']}."))
        return [*blocks, *show_dropped(self["dropped"])]

    def _site(self, cell: Sequence[Any]) -> str:
        """The sender of a cell, as an edit would name it."""
        entries = [str(entry) for axis, entry in zip(self["axes"], cell, strict=True) if axis in _SITE_AXES]
        return ".".join([self["kind"], *entries] if self["axes"][0] == "layer" else entries)

    def _method(self) -> str:
        settings = self.settings
        sender = {"z": "each head's output", "mlp_out": "each MLP's output"}.get(
            self["kind"], f"each {settings['site']}"
        )
        run, other = ("corrupt", "clean") if settings["direction"] == "denoising" else ("clean", "corrupt")
        value = {
            "corrupt": f"its value in the {other} run",
            "mean": mean_label(self["mean_over"], self.data.get("templates")),
            "zero": "zero",
        }[settings["replacement"]]
        place = f"one {settings['by']} at a time" if settings["by"] else "at all positions"
        place = place if settings["by"] or settings["at"] is None else f"at {settings['at']!r}"
        text = f"{settings['direction'].capitalize()}: in the {run} run, {sender} is set to {value}, {place}."
        if not self["frozen"]:
            return f"{text} Nothing is frozen."
        held = (
            "Other heads and MLPs are frozen" if "mlp" in self["frozen"] else "Other heads are frozen and MLPs respond"
        )
        receivers = (
            settings["receivers"] if isinstance(settings["receivers"], str) else ", ".join(settings["receivers"])
        )
        return f"{text} {held}; only what then arrives at {receivers} is changed."

    def _baselines(self) -> str:
        count = len(self.prompts)
        text = f"{metric_label(self.settings['metric']).capitalize()}, {count} prompt{'s' * (count != 1)}: "
        text = text.replace("Kl", "KL") + f"clean {number(self['clean'], '.3f')}"
        return text + ("." if self["corrupt"] is None else f", corrupt {number(self['corrupt'], '.3f')}.")

    def _maps(self, shown: str, values: NDArray[np.float64]) -> list[Block]:
        axes, labels = self["axes"], {axis: list(map(str, entries)) for axis, entries in self["labels"].items()}
        title = "Effect: the change as a share of clean minus corrupt"
        title = title if shown == "effects" else f"Change in {metric_label(self.settings['metric'])}"
        limit = float(np.nanmax(np.abs(values), initial=0.0)) or None

        def heatmap(grid: NDArray[np.float64], name: str) -> Heatmap:
            cells = [[None if np.isnan(value) else float(value) for value in row] for row in grid]
            if len(axes) == 1:
                return Heatmap(cells, [self["kind"]], labels[axes[0]], axes[0], name, limit=limit)
            return Heatmap(cells, labels[axes[0]], labels[axes[1]], f"{axes[0]}\\{axes[1]}", name, limit=limit)

        if len(axes) < 3:
            return [heatmap(np.atleast_2d(values), title)]
        strongest = int(np.nan_to_num(np.abs(values)).max((0, 1)).argmax())
        maps = [heatmap(values[..., i], f"{title}, at {place}") for i, place in enumerate(labels[axes[2]])]
        return [maps[strongest], Fold(f"Every {axes[2]}", maps)]

    def _largest(self, shown: str, values: NDArray[np.float64]) -> Table:
        axes, interval = self["axes"], self[f"{shown}_interval"]
        spec = "+.3f" if np.nanmax(np.abs(values), initial=1.0 if np.isnan(values).all() else 0.0) >= 0.02 else "+.2e"
        rows = []
        for flat in np.argsort(-np.abs(values), axis=None, kind="stable")[:_LARGEST]:
            index = np.unravel_index(flat, values.shape)
            cell = [self["labels"][axis][i] for axis, i in zip(axes, index, strict=True)]
            place = "" if axes[-1] in _SITE_AXES else f" at {cell[-1]}"
            row = [self._site(cell) + place, number(float(values[index]), spec)]
            if interval:
                row.append(
                    " to ".join(
                        number(float(np.array(interval[end], dtype=float)[index]), spec) for end in ("low", "high")
                    )
                )
            rows.append(row)
        median = number(float(np.ma.median(np.ma.masked_invalid(np.abs(values)))), spec[1:])
        caption = f"For comparison, the median size over all {values.size} patches is {median}. " * (
            values.size > _LARGEST
        )
        if interval:
            caption += "Intervals come from resampling the prompts, and are not corrected for picking the largest."
        return Table(["patched", shown[:-1], *(["95% interval"] if interval else [])], rows, "Largest", caption.strip())
