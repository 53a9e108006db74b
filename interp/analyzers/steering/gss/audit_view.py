"""The page of an audit: which texts are reproduced, token by token."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.result import Result
from interp.errors import counted
from interp.report import Block, Fold, Note, ShadedRow, ShadedTokens, Table, Verdict, join_tokens, number
from interp.stats import estimate_mean

_MISSED, _PREDICTED, _REPRODUCED = -0.45, 0.2, 1.0
_LISTED, _OPEN, _FOLDED, _TOKENS = 30, 3, 20, 3000


@dataclass(frozen=True, kw_only=True)
class AuditedWindow:
    """One window of a text, and whether each scored token is the model's first choice."""

    text: int
    first: int
    reproduced: bool
    accuracy: float
    loss: float
    reference_loss: float | None
    """Only of a window that is reproduced."""
    correct: list[bool]


@dataclass(frozen=True)
class MemorisationFindings:
    reproduced: int
    reference: str
    windows: list[AuditedWindow]


class MemorisationResult(Result[MemorisationFindings]):
    """`windows` has every window of every text, and `reproduced` counts those that greedy decoding gives."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in vars(window).items() if key != "correct"} for window in self.found.windows
        ]

    def findings(self) -> list[Block]:
        by_text: dict[int, list[AuditedWindow]] = {}
        for window in self.found.windows:
            by_text.setdefault(window.text, []).append(window)
        order = sorted(by_text, key=lambda text: -sum(window.reproduced for window in by_text[text]))
        shaded = [self._shaded(text, by_text[text]) for text in order[:_FOLDED]]
        legend = (
            "Dark blue: inside a reproduced window. Pale blue: the model's first choice. Red: not its first choice. "
            "Unshaded: only a prompt, or after the last whole window."
        )
        return [
            self._verdict(),
            Note(
                f"{self.found.reproduced} of {len(self.found.windows)} windows are reproduced: greedy decoding from "
                f"{self.settings['prefix']} tokens gives the next {self.settings['continuation']} exactly."
            ),
            Table(
                ["text", "begins", "reproduced", "windows", "token accuracy", "loss", "reference's loss"],
                [self._row(text, by_text[text]) for text in order[:_LISTED]],
                caption=f"Losses are nats per token, on the reproduced windows. The reference is "
                f"{self.found.reference}: where its loss is as low, the text is predictable rather than memorised."
                + (f" The {_LISTED} most reproduced of {len(order)} texts." if len(order) > _LISTED else ""),
            ),
            ShadedTokens(shaded[:_OPEN], "Token by token", limit=1.0, legend=legend, named=0),
            *([Fold("More texts", [ShadedTokens(shaded[_OPEN:], limit=1.0)])] if shaded[_OPEN:] else []),
        ]

    def _verdict(self) -> Verdict:
        found = self.found
        counts = f"The model reproduces {found.reproduced} of {counted(len(found.windows), 'window')} verbatim"
        if not (losses := [(one.loss, one.reference_loss) for one in found.windows if one.reference_loss is not None]):
            return Verdict(None, f"{counts}.")
        ours, theirs = (estimate_mean(own).value for own in zip(*losses, strict=True))
        return Verdict(
            estimate_mean([reference - own for own, reference in losses]).at_least > 0,
            f"{counts}, with a loss there of {ours:.2f}, against {theirs:.2f} for the reference, {found.reference}.",
        )

    def _row(self, text: int, windows: list[AuditedWindow]) -> list[str]:
        reproduced = [window for window in windows if window.reproduced]
        losses = [
            number(sum(getattr(window, key) for window in reproduced) / len(reproduced) if reproduced else None)
            for key in ("loss", "reference_loss")
        ]
        accuracy = sum(window.accuracy for window in windows) / len(windows)
        begins = join_tokens(self.tokens(text)[:12])[:32]
        return [str(text), begins, str(len(reproduced)), str(len(windows)), number(accuracy), *losses]

    def _shaded(self, text: int, windows: list[AuditedWindow]) -> ShadedRow:
        tokens = self.tokens(text)
        values: list[float | None] = [None] * len(tokens)
        # Later entries win: the window that gives a token most context, and any that is reproduced.
        for window in sorted(windows, key=lambda window: (window.reproduced, -window.first)):
            for at, correct in enumerate(window.correct, window.first + self.settings["prefix"]):
                values[at] = _REPRODUCED if window.reproduced else _PREDICTED if correct else _MISSED
        cut = f", first {_TOKENS:,} tokens" if len(tokens) > _TOKENS else ""
        return ShadedRow(tokens[:_TOKENS], values[:_TOKENS], f"text {text}{cut}")
