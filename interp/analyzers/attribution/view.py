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
            self._verdict(),
            *intro,
            Note(f"The parts add up to the answer's {against}: {total}."),
            self._map(),
            self._largest(),
        ]

    def _verdict(self) -> Verdict:
        found = self.found
        largest = np.argsort(-np.abs(found.mean))[:_LARGEST]
        top, mean, control = largest[0], found.mean, found.control
        finding = (
            f"The largest direct effect is that of {_named(found.components[top])}: {number(mean[top], '+.2f')} of "
            f"{number(float(np.mean(found.totals)), '+.2f')} in all, against "
            f"{between(control.low[top], control.high[top], '+.2f')} for random tokens."
        )
        if found.p is None:
            return Verdict(None, finding)
        outside = ((mean < control.low) | (mean > control.high))[largest].sum()
        return Verdict(
            found.p <= ALPHA,
            f"{finding} {outside} of the {len(largest)} largest parts lie outside the range of random tokens, and "
            f"p = {found.p:.3f} for any part standing out this far.",
        )

    def _map(self) -> Heatmap:
        found, interval = self.found, self.found.mean_interval
        cells, *ends = (
            {
                (part.layer, part.head if part.kind == "head" else part.kind): value
                for part, value in zip(found.components, values, strict=True)
                if part.layer is not None and part.kind != "attn_bias"
            }
            for values in (found.mean, *((interval.low, interval.high) if interval else ()))
        )
        caption = "What each writes straight to the output, not through later layers. Positive helps the answer."
        return layer_map(cells, "Direct effect of each head, in logits", caption, unit="logits", ends=ends)

    def _largest(self) -> Table:
        found, interval = self.found, self.found.mean_interval
        rows = [
            {
                "component": _named(found.components[i]),
                "logits": number(found.mean[i], "+.2f"),
                "95% interval": between(interval.low[i], interval.high[i], "+.2f") if interval else None,
                "random tokens": between(found.control.low[i], found.control.high[i], "+.2f"),
            }
            for i in np.argsort(-np.abs(found.mean))[:_LARGEST]
        ]
        scaled = ", scaled to the length of their direction" if found.p is not None else ""
        caption = (
            "Direct effects only, with the final norm's scale frozen. Control: the middle 95% of the same value "
            f"with random tokens in place of each answer and contrast{scaled}; a part inside that range is no more "
            "about this answer than about any other."
        )
        return Table.of(rows, "Largest parts", caption)


def _named(part: Component) -> str:
    return f"layer {part.layer}'s output bias b_O" if part.kind == "attn_bias" else str(part).replace("mlp", "MLP")
