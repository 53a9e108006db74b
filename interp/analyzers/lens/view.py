"""The lens as a table by layer, and a grid over positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.predictions import ExplainedPrediction, show_each, show_prediction
from interp.analyzers.base.result import Result
from interp.engine import Prediction
from interp.report import Block, Curve, Curves, Heatmap, Table, number, percent, quoted, token_at
from interp.stats import Floats, mean_interval


@dataclass(frozen=True)
class PromptLens:
    """One prompt's prediction after each layer."""

    prediction: ExplainedPrediction
    layers: list[Prediction]
    """At the last position."""
    positions: list[int]
    top_tokens: list[list[str]]
    """`[layer][position]`, as are `top_probs`."""
    top_probs: Floats


@dataclass(frozen=True)
class LensFindings:
    layers: list[str]
    lenses: list[PromptLens]


class LensResult(Result[LensFindings]):
    """`lenses[prompt]["layers"][i]` is the prediction after `layers[i]`."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "layer": layer, "top_token": row.top_tokens[0], "top_prob": row.top_probs[0]}
            | {key: getattr(row, key) for key in ("answer_prob", "contrast_prob", "answer_rank", "logit_diff")}
            for index, lens in enumerate(self.found.lenses)
            for layer, row in zip(self.found.layers, lens.layers, strict=True)
        ]

    def findings(self) -> list[Block]:
        predictions = [lens.prediction for lens in self.found.lenses]
        return [*show_each(self.prompts, predictions, self._prompt), self._curves()]

    def _prompt(self, index: int) -> list[Block]:
        lens, tokens = self.found.lenses[index], self.prompts[index]["tokens"]
        contrasted = bool(lens.prediction.contrast)
        rows = [
            {
                "after layer": layer,
                "top tokens": "  ".join(f"{quoted(row.top_tokens[i])} {percent(row.top_probs[i])}" for i in (0, 1)),
                "answer": percent(row.answer_prob),
                "rank": row.answer_rank,
                "contrast": percent(row.contrast_prob) if contrasted else None,
                "logit diff": number(row.logit_diff, "+.2f") if contrasted else None,
            }
            for layer, row in zip(self.found.layers, lens.layers, strict=True)
        ]
        caption = "Each layer's residual is normalised by its own scale. The last row is the model's output."
        blocks = [*show_prediction(tokens, lens.prediction), Table.of(rows, caption=caption)]
        if len(lens.positions) > 1:
            names = [token_at(tokens, position) for position in lens.positions]
            title = "Top token after each layer, shaded by its probability"
            blocks.append(
                Heatmap(lens.top_probs, self.found.layers, names, "layer", title, labels=lens.top_tokens, limit=1)
            )
        return blocks

    def _curves(self) -> Curves:
        curves = []
        for role in ("answer", "contrast"):
            probs = [
                [getattr(row, f"{role}_prob") for row in lens.layers[1:]]
                for lens in self.found.lenses
                if getattr(lens.prediction, role)
            ]
            if probs:
                interval = mean_interval(probs)
                low, high = (None, None) if interval is None else (interval.low.tolist(), interval.high.tolist())
                curves.append(
                    Curve(role, range(len(probs[0])), np.mean(probs, 0).tolist(), low, high, role == "contrast")
                )
        caption = "Means over the prompts, with 95% bootstrap intervals." if len(self.prompts) > 1 else ""
        return Curves(curves, "after layer", "probability", caption=caption)
