"""Attribution as a map of heads and MLPs, and the largest parts beside their control."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.layer_map import layer_map
from interp.analyzers.base.predictions import ExplainedPrediction, list_predictions, show_prediction
from interp.analyzers.base.result import Result
from interp.engine import Component
from interp.report import Block, Heatmap, Note, Table, Verdict, between, number
from interp.stats import ALPHA, Floats, Interval

_LARGEST = 10


@dataclass(frozen=True, kw_only=True)
class AttributionFindings:
    predictions: list[ExplainedPrediction]
    components: list[Component]
    values: Floats
    """`[prompt, component]`."""
    totals: list[float]
    mean: Floats
    mean_interval: Interval | None
    control: Interval
    """Of the mean, with random tokens in place of the answers."""
    p: float | None = None
    """That any part stands out this far. None in a result that was saved with a control of another scale."""


class AttributionResult(Result[AttributionFindings]):
    """`values[prompt][i]` is the part of `totals[prompt]` that `components[i]` wrote."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "component": str(component), **vars(component), "value": value}
            for index, values in enumerate(self.found.values.tolist())
            for component, value in zip(self.found.components, values, strict=True)
        ]

    def findings(self) -> list[Block]:
        predictions, several = self.found.predictions, len(self.prompts) > 1
        against = "the contrast's" if predictions[0].contrast else "the vocabulary's mean"
        against = f"logit minus {against}"
        if self.found.components[-1].kind == "entropy":
            against = "log-probability" + " minus the contrast's" * bool(predictions[0].contrast)
        total = number(float(np.mean(self.found.totals)), "+.2f") + (" on average" if several else "")
        if several:
            intro: list[Block] = [list_predictions(self.prompts, predictions)]
        else:
            intro = show_prediction(self.prompts[0]["tokens"], predictions[0])
        return [
            *self._verdict(),
            *intro,
            Note(f"The parts add up to the answer's {against}: {total}."),
            self._map(),
            self._largest(),
        ]

    def _verdict(self) -> list[Block]:
        if (p := self.found.p) is None:
            return []
        mean, control = self.found.mean, self.found.control
        largest = np.argsort(-np.abs(mean))[:_LARGEST]
        outside = ((mean < control.low) | (mean > control.high))[largest].sum()
        reason = (
            f"{outside} of the {len(largest)} largest parts lie outside the range of random tokens, and p = {p:.3f} "
            "for any part standing out this far."
        )
        return [Verdict(p <= ALPHA, reason)]

    def _map(self) -> Heatmap:
        cells = {
            (part.layer, part.head if part.kind == "head" else part.kind): value
            for part, value in zip(self.found.components, self.found.mean, strict=True)
            if part.layer is not None and part.kind != "attn_bias"
        }
        return layer_map(cells, "Direct effect of each head, in logits")

    def _largest(self) -> Table:
        found, interval = self.found, self.found.mean_interval
        rows = [
            {
                "component": str(found.components[i]),
                "logits": number(found.mean[i], "+.2f"),
                "95% interval": between(interval.low[i], interval.high[i], "+.2f") if interval else None,
                "random tokens": between(found.control.low[i], found.control.high[i], "+.2f"),
            }
            for i in np.argsort(-np.abs(found.mean))[:_LARGEST]
        ]
        scaled = ", scaled to the length of their direction" if found.p is not None else ""
        caption = (
            "Direct effects only, with the final norm's scale frozen. Control: the middle 95% of the same figure "
            f"with random tokens in place of each answer and contrast{scaled}; a part inside that range is no more "
            "about this answer than about any other."
        )
        return Table.of(rows, "Largest parts", caption)
