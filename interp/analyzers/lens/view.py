"""The lens as a table by layer, and a grid over positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.predictions import ExplainedPrediction, name_options, show_each, show_prediction
from interp.analyzers.base.result import Result
from interp.engine import Prediction
from interp.report import Block, Curve, Curves, Heatmap, Table, Verdict, number, percent, quoted, token_at
from interp.stats import Floats, mean_interval

_METHODS = {
    "lens": "Each layer's residual is normalised by its own scale.",
    "tuned-lens": "Each layer's residual goes through its trained translator, and is then read as the last one is.",
    "jacobian-lens": "Each layer's residual goes through its mean Jacobian: this shows what it would come to say.",
    "patchscopes": "Each layer's residual is put in the target prompt, whose next token is shown.",
}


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


@dataclass(frozen=True)
class ComparedLensFindings(LensFindings):
    """Of another lens than the logit lens, which is its control."""

    logit_lens: list[PromptLens]
    continuations: list[list[str]] | None
    """Of Patchscopes: `[prompt][layer]`, what the target goes on to say."""


class LensResult(Result[ComparedLensFindings | LensFindings]):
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
        each, curves = show_each(self.prompts, predictions, self._prompt), self._curves()
        grids: list[Block] = [block for block in each if isinstance(block, Heatmap)]
        return [self._verdict().showing(*(grids or [curves])), *each, curves]

    def _verdict(self) -> Verdict:
        lenses, layers = self.found.lenses, self.found.layers
        subject = "The answer" if lenses[1:] else name_options(lenses[0].prediction.answer)

        def course(own: list[PromptLens]) -> str:
            top = np.mean([[row.answer_rank == 1 for row in lens.layers] for lens in own], axis=0) > 0.5
            first = len(top) - int(np.cumprod(top[::-1]).sum())
            return f"from layer {layers[first]} on".replace("layer embed", "the embedding") if top[-1] else ""

        final = percent(float(np.mean([lens.layers[-1].answer_prob or 0 for lens in lenses])))
        if not (ours := course(lenses)):
            return Verdict(None, f"{subject} ends with a probability of {final}, and is not the top prediction.")
        beside = f"; by the logit lens, {course(self._control)}" if self._control else ""
        most = " of most prompts" * bool(lenses[1:])
        return Verdict(None, f"{subject} is the top prediction{most} {ours}, and ends at {final}{beside}.")

    @property
    def _control(self) -> list[PromptLens] | None:
        return getattr(self.found, "logit_lens", None)

    def _continuations(self, index: int) -> list[str]:
        texts = getattr(self.found, "continuations", None)
        return [*texts[index], ""] if texts else []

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
        if control := self._control:
            for row, plain in zip(rows, control[index].layers, strict=True):
                row["logit lens"] = f"{quoted(plain.top_tokens[0])}, answer {percent(plain.answer_prob)}"
        for row, text in zip(rows, self._continuations(index), strict=False):
            row["continues"] = quoted(text)
        caption = f"{_METHODS.get(self.analyzer, _METHODS['lens'])} The last row is the model's output."
        blocks = [*show_prediction(tokens, lens.prediction), Table.of(rows, caption=caption)]
        if len(lens.positions) > 1:
            names = [token_at(tokens, position) for position in lens.positions]
            title = "Top token after each layer, shaded by its probability"
            blocks.append(
                Heatmap(
                    lens.top_probs,
                    self.found.layers,
                    names,
                    "layer\\position",
                    title,
                    labels=lens.top_tokens,
                    limit=1,
                    unit="probability",
                )
            )
        return blocks

    def _curves(self) -> Curves:
        curves, first = [], int(self.found.layers[0] == "embed")
        layers, lenses = [*map(int, self.found.layers[first:])], self.found.lenses
        lines = {"answer": lenses, "contrast": lenses, "answer, by the logit lens": self._control or []}
        for name, own in lines.items():
            role = name.partition(",")[0]
            probs = [
                [getattr(row, f"{role}_prob") for row in lens.layers[first:]]
                for lens in own
                if getattr(lens.prediction, role)
            ]
            if probs:
                interval = mean_interval(probs)
                low, high = (None, None) if interval is None else (interval.low.tolist(), interval.high.tolist())
                curves.append(Curve(name, layers, np.mean(probs, 0).tolist(), low, high, name != "answer"))
        caption = "Means over the prompts, with 95% bootstrap intervals." if len(self.prompts) > 1 else ""
        return Curves(curves, "after layer", "probability", caption=caption)
