"""The lens as a table by layer, and a grid over positions."""

from typing import Any

import numpy as np

from interp.analyzers.base.predictions import show_each, show_prediction
from interp.analyzers.base.result import Result
from interp.report import Block, Curve, Curves, Heatmap, Table, number, percent, quoted, token_at
from interp.stats import mean_interval

_SCORES = ("answer_prob", "contrast_prob", "answer_rank", "logit_diff")


class LensResult(Result):
    """`lenses[prompt]["layers"][i]` is the prediction after `layers[i]`."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "layer": layer, "top_token": row["top_tokens"][0], "top_prob": row["top_probs"][0]}
            | {score: row[score] for score in _SCORES}
            for index, lens in enumerate(self["lenses"])
            for layer, row in zip(self["layers"], lens["layers"], strict=True)
        ]

    def findings(self) -> list[Block]:
        predictions = [lens["prediction"] for lens in self["lenses"]]
        return [*show_each(self.prompts, predictions, self._prompt), self._curves()]

    def _prompt(self, index: int) -> list[Block]:
        lens, tokens = self["lenses"][index], self.prompts[index]["tokens"]
        columns = ["after layer", "top tokens", "answer", "rank", "contrast", "logit diff"]
        columns = columns if lens["prediction"]["contrast"] else columns[:4]
        rows = [
            [
                layer,
                "  ".join(
                    f"{quoted(t)} {percent(p)}" for t, p in zip(row["top_tokens"][:2], row["top_probs"], strict=False)
                ),
                percent(row["answer_prob"]),
                str(row["answer_rank"]),
                percent(row["contrast_prob"]),
                number(row["logit_diff"], "+.2f"),
            ][: len(columns)]
            for layer, row in zip(self["layers"], lens["layers"], strict=True)
        ]
        caption = "Each layer's residual is normalised by its own scale. The last row is the model's output."
        blocks = [*show_prediction(tokens, lens["prediction"]), Table(columns, rows, caption=caption)]
        if len(lens["positions"]) > 1:
            names = [token_at(tokens, position) for position in lens["positions"]]
            title = "Top token after each layer, shaded by its probability"
            blocks.append(
                Heatmap(lens["top_probs"], self["layers"], names, "layer", title, labels=lens["top_tokens"], limit=1)
            )
        return blocks

    def _curves(self) -> Curves:
        curves = []
        for role in ("answer", "contrast"):
            probs = [
                [row[f"{role}_prob"] for row in lens["layers"][1:]]
                for lens in self["lenses"]
                if lens["prediction"][role]
            ]
            if probs:
                interval = mean_interval(probs)
                low, high = (None, None) if interval is None else (interval.low.tolist(), interval.high.tolist())
                curves.append(
                    Curve(role, range(len(probs[0])), np.mean(probs, 0).tolist(), low, high, role == "contrast")
                )
        caption = "Means over the prompts, with 95% bootstrap intervals." if len(self.prompts) > 1 else ""
        return Curves(curves, "after layer", "probability", caption=caption)
