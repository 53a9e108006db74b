"""How a model differs from its base: by token, by group of prompts, and by layer."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from interp.analyzers.base.result import Result
from interp.report import (
    Block,
    Curve,
    Curves,
    Fold,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    Verdict,
    number,
    quoted,
    with_interval,
)
from interp.stats import Estimate, estimate_mean

_LISTED, _BEFORE, _AFTER = 5, 24, 6


@dataclass(frozen=True)
class AnswerChange:
    """A prompt's answer in both models."""

    prob: float
    logit_diff: float | None
    base_prob: float
    base_logit_diff: float | None
    random: float | None
    """After the random changes: the logit difference, or without a contrast the probability."""


@dataclass(frozen=True, kw_only=True)
class PromptChange:
    """Means over a prompt's tokens, in nats."""

    group: str | None
    kl: float
    loss: float
    base_loss: float
    random_loss: float | None
    answer: AnswerChange | None


@dataclass(frozen=True)
class Shifted:
    """A figure's mean over prompts in the base, and how it moves from there."""

    base: float
    change: Estimate
    random_change: float | None

    @classmethod
    def of(cls, rows: list[tuple[Any, Any, Any]], seed: int) -> Self | None:
        """From each prompt's figure in the base, in the model, and after the random changes."""
        if not (rows := [row for row in rows if math.isfinite(row[0])]):
            return None
        base, own, random = zip(*rows, strict=True)
        change = estimate_mean([b - a for a, b in zip(base, own, strict=True)], seed=seed)
        return cls(fmean(base), change, None if None in random else fmean(random) - fmean(base))


@dataclass(frozen=True)
class GroupChange:
    group: str | None
    prompts: int
    kl: Estimate
    loss: Shifted | None
    logit_diff: Shifted | None
    """Of the prompts that have a contrast."""
    answer_prob: Shifted | None
    """Of those that have only an answer."""

    @classmethod
    def of(cls, group: str | None, prompts: list[PromptChange], seed: int) -> Self:
        answers = [one.answer for one in prompts if one.answer]
        figures: list[list[tuple[Any, Any, Any]]] = [
            [(one.base_loss, one.loss, one.random_loss) for one in prompts],
            [(one.base_logit_diff, one.logit_diff, one.random) for one in answers if one.logit_diff is not None],
            [(one.base_prob, one.prob, one.random) for one in answers if one.logit_diff is None],
        ]
        kl = estimate_mean([one.kl for one in prompts], seed=seed)
        return cls(group, len(prompts), kl, *(Shifted.of(rows, seed) for rows in figures))


@dataclass(frozen=True)
class WorstToken:
    """A position at which the two models' predictions differ most."""

    prompt: int
    position: int
    kl: float
    base_predicts: str
    predicts: str


@dataclass(frozen=True)
class ChangedPart:
    """A module, such as one block's MLP, whose weights changed."""

    module: str
    layer: int | None
    relative: float


@dataclass(frozen=True, kw_only=True)
class LayerChange:
    weights: float
    activations: float
    """The mean over tokens of the residual's change, relative to its length in the base."""
    random_activations: float | None
    shared: float
    """The length of the mean change over the mean length of the changes: 1 if every token moves alike."""
    promotes: list[str]
    """The mean change, read through the logit lens."""
    random_promotes: list[str]


@dataclass(frozen=True)
class ResetLayer:
    """The model with the base's weights in one block, or with None in all that lies outside the blocks."""

    layer: int | None
    undone: float
    """The share of the KL from the base that goes."""
    loss_change: float


@dataclass(frozen=True, kw_only=True)
class DiffFindings:
    base: dict[str, Any]
    kl: list[list[float]]
    """`[prompt][position]`: KL(model || base) of the prediction made there."""
    mean_kl: Estimate
    random_kl: list[float]
    per_prompt: list[PromptChange]
    groups: list[GroupChange]
    worst: list[WorstToken]
    weights: dict[str, float]
    parts: list[ChangedPart]
    """The most changed first."""
    layers: list[LayerChange]
    resets: list[ResetLayer]
    why_no_control: str | None


class DiffResult(Result[DiffFindings]):
    """`kl[prompt][position]`, `weights[name]`, and `groups`. `to_frame()` has a row for each prompt."""

    def records(self) -> list[dict[str, Any]]:
        rows = []
        for row, one in enumerate(self.found.per_prompt):
            answer = {f"answer_{key}": value for key, value in vars(one.answer).items()} if one.answer else {}
            figures = {key: value for key, value in vars(one).items() if key != "answer"}
            rows.append({"prompt": row, **figures, "loss_change": one.loss - one.base_loss, **answer})
        return rows

    def findings(self) -> list[Block]:
        found = self.found
        if not found.worst:
            changed = f", though {len(found.parts)} of its modules have other weights" if found.parts else ""
            return [Verdict(None, f"On these prompts it predicts exactly as {found.base['name']} does{changed}.")]
        parts = [{"module": one.module, "relative change": number(one.relative, ".3g")} for one in found.parts]
        caption = f"The norm of the change over that of the base's weights. Modules that changed: {len(parts)}."
        groups = self._groups()
        return [
            self._verdict().showing(*groups[:1] * (len(found.groups) > 1)),
            self._curves(),
            *groups,
            self._worst(),
            *([Table.of(parts[:_LISTED], "Weights that changed most", caption)] if parts else []),
            *self._resets(),
            Fold("Every layer", [self._layers()]),
        ]

    def _verdict(self) -> Verdict:
        found = self.found
        text = f"It differs from {found.base['name']} by a KL of {found.mean_kl.value:.3g} nats a token"
        all_read = found.parts and not any(math.isnan(one.weights) for one in found.layers)
        where = f" Its weights changed most in {found.parts[0].module}." if all_read else ""
        if not found.random_kl:
            why = found.why_no_control or ("controls=0" if found.parts else "the weights are the same")
            return Verdict(None, f"{text}. There is no random change to compare, since {why}.{where}")
        most = max(found.random_kl)
        return Verdict(
            found.mean_kl.value > most,
            f"{text}, against at most {most:.3g} for random changes of the same size.{where}",
        )

    def _curves(self) -> Curves:
        layers, numbers = self.found.layers, range(len(self.found.layers))
        curves = [
            Curve("residual stream", numbers, [one.activations for one in layers]),
            Curve("weights", numbers, [one.weights for one in layers]),
        ]
        if self.found.random_kl:
            random = [one.random_activations for one in layers]
            curves.append(Curve("stream, after a random change", numbers, random, control=True))
        return Curves(curves, "layer", "relative change", "Change by layer")

    def _groups(self) -> list[Block]:
        blocks: list[Block] = []
        for key, title, caption in (
            ("logit_diff", "Logit difference", "The answer against its contrast."),
            ("answer_prob", "Probability of the answer", ""),
            ("loss", "Loss", "In nats a token. It falls most on texts like those that were trained on."),
        ):
            rows = [
                {
                    "group": group.group or "all" * (len(self.found.groups) == 1) or "(none)",
                    "prompts": group.prompts,
                    "base": number(own.base, ".3g"),
                    "change (95% interval)": with_interval(own.change, "+.3g"),
                    "random change": None if own.random_change is None else number(own.random_change, "+.3g"),
                    "KL": number(group.kl.value, ".3g") if key == "loss" else None,
                }
                for group in self.found.groups
                if (own := getattr(group, key))
            ]
            blocks += [Table.of(rows, title, caption)] if rows else []
        return blocks

    def _worst(self) -> ShadedTokens:
        rows = []
        for one in self.found.worst[:_LISTED]:
            shown = slice(max(one.position - _BEFORE, 0), one.position + _AFTER)
            label = f"prompt {one.prompt}: {one.kl:.2g}, {quoted(one.base_predicts)} to {quoted(one.predicts)}"
            tokens, kl = self.tokens(one.prompt)[shown], self.found.kl[one.prompt][shown]
            rows.append(ShadedRow(tokens, kl, label, one.position - shown.start))
        caption = "The KL after the marked token, and what the base and this model predict there."
        return ShadedTokens(rows, "Where the predictions differ most", caption)

    def _resets(self) -> list[Block]:
        rows = [
            {
                "reset": "all outside the blocks" if one.layer is None else f"layer {one.layer}",
                "KL undone": number(one.undone, ".0%"),
                "change in loss": number(one.loss_change, "+.3g"),
            }
            for one in sorted(self.found.resets, key=lambda one: -one.undone)[:_LISTED]
        ]
        caption = "One layer at a time gets the base's weights back. A large change in weights need not matter."
        return [Table.of(rows, "Critical layers", caption)] if rows else [Note("No layer was reset.")]

    def _layers(self) -> Table:
        undone = {one.layer: one.undone for one in self.found.resets}
        rows = [
            {
                "layer": layer,
                "weights": number(one.weights, ".3g"),
                "stream": number(one.activations, ".3g"),
                "KL undone": number(undone[layer], ".0%") if layer in undone else None,
                "shared": number(one.shared),
                "mean change promotes": " ".join(map(quoted, one.promotes)),
                "a random one's": " ".join(map(quoted, one.random_promotes[:3])),
            }
            for layer, one in enumerate(self.found.layers)
        ]
        caption = (
            "The stream's mean change is read through the logit lens. Shared is its length over that of one token's "
            "change: 1 if all move alike. First tokens, which are attention sinks, are left out."
        )
        return Table.of(rows, caption=caption)
