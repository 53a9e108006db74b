"""Attribution as a map of heads and MLPs, and the largest parts beside their control."""

from typing import Any

import numpy as np

from interp.analyzers.base.predictions import list_predictions, show_prediction
from interp.analyzers.base.result import Result
from interp.engine import Component
from interp.report import Block, Heatmap, Note, Table, Verdict, number
from interp.stats import ALPHA

_LARGEST = 10


class AttributionResult(Result):
    """`values[prompt][i]` is the part of `totals[prompt]` that `components[i]` wrote."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "component": str(Component(**component)), **component, "value": value}
            for index, values in enumerate(self["values"])
            for component, value in zip(self["components"], values, strict=True)
        ]

    def findings(self) -> list[Block]:
        predictions, several = self["predictions"], len(self.prompts) > 1
        against = "the contrast's" if predictions[0]["contrast"] else "the vocabulary's mean"
        total = number(float(np.mean(self["totals"])), "+.2f") + (" on average" if several else "")
        if several:
            intro: list[Block] = [list_predictions(self.prompts, predictions)]
        else:
            intro = show_prediction(self.prompts[0]["tokens"], predictions[0])
        return [
            *self._verdict(),
            *intro,
            Note(f"The parts add up to the answer's logit minus {against}: {total}."),
            self._map(),
            self._largest(),
        ]

    def _verdict(self) -> list[Block]:
        if (p := self.data.get("p")) is None:  # saved with a control of another scale
            return []
        mean, control = np.array(self["mean"]), self["control"]
        largest = np.argsort(-np.abs(mean))[:_LARGEST]
        outside = ((mean < control["low"]) | (mean > control["high"]))[largest].sum()
        reason = (
            f"{outside} of the {len(largest)} largest parts lie outside the range of random tokens, and p = {p:.3f} "
            "for any part standing out this far."
        )
        return [Verdict(p <= ALPHA, reason)]

    def _map(self) -> Heatmap:
        value = {Component(**component): mean for component, mean in zip(self["components"], self["mean"], strict=True)}
        layers = [component.layer for component in value if component.kind == "mlp"]
        heads = [component.head for component in value if component.kind == "head" and component.layer == 0]
        grid = [
            [*(value[Component("head", layer, head)] for head in heads), value[Component("mlp", layer)]]
            for layer in layers
        ]
        return Heatmap(
            grid, list(map(str, layers)), [*map(str, heads), "MLP"], "layer", "Direct effect of each head, in logits"
        )

    def _largest(self) -> Table:
        def between(interval: dict[str, list[float]], i: int) -> str:
            return f"{number(interval['low'][i], '+.2f')} to {number(interval['high'][i], '+.2f')}"

        intervals = {"95% interval": self["mean_interval"], "random tokens": self["control"]}
        intervals = {name: interval for name, interval in intervals.items() if interval is not None}
        rows = [
            [str(Component(**self["components"][i])), number(self["mean"][i], "+.2f")]
            + [between(interval, i) for interval in intervals.values()]
            for i in np.argsort(-np.abs(self["mean"]))[:_LARGEST]
        ]
        scaled = ", scaled to the length of their direction" if "p" in self.data else ""
        caption = (
            "Direct effects only, with the final norm's scale frozen. Control: the middle 95% of the same figure "
            f"with random tokens in place of each answer and contrast{scaled}; a part inside that range is no more "
            "about this answer than about any other."
        )
        return Table(["component", "logits", *intervals], rows, "Largest parts", caption)
