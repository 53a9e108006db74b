"""What each sentence of a reply does to its outcome, beside shuffled outcomes."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from interp.report import Block, Curve, Curves, Fold, Table, Verdict, number, quoted, with_interval
from interp.stats import ALPHA, Estimate, Ints

Kind = Literal["written", "injected", "removed"]
_DRAWN, _WIDTH = 4, 70


@dataclass(frozen=True)
class SentenceEffect:
    """Continuations before and after a sentence is written, injected or removed."""

    kind: Kind
    prompt: int
    sentence: int
    text: str
    positive: Ints
    """Before and after: how many had the outcome, of those `judged`."""
    judged: Ints
    w: float
    """Cohen's w."""
    null_w: float
    """What 95% of shuffles stay within."""
    p: float
    """By Fisher's exact test."""
    q: float
    """The same, corrected for all the result's sentences by Benjamini and Hochberg's rule."""

    @property
    def shares(self) -> list[float]:
        return [yes / total if total else math.nan for yes, total in zip(self.positive, self.judged, strict=True)]

    def record(self) -> dict[str, Any]:
        before, after = self.shares
        own = {key: value for key, value in vars(self).items() if key not in ("positive", "judged")}
        return own | {"before": before, "after": after, "change": after - before, "judged": int(self.judged.sum())}


@dataclass(frozen=True)
class PooledEffect:
    """All injections, or all removals, together."""

    kind: Kind
    prompts: int
    change: Estimate
    """In the share with the outcome, with an interval over prompts."""
    w: float
    null_w: float
    p: float


def sentence_report(effects: list[SentenceEffect], pooled: list[PooledEffect]) -> list[Block]:
    written = [one for one in effects if one.kind == "written"]
    prompts = sorted({one.prompt for one in written})
    curves = []
    for prompt in prompts[:_DRAWN]:
        own = [one for one in written if one.prompt == prompt]
        curves.append(Curve(f"prompt {prompt}", range(len(own) + 1), [own[0].shares[0], *(e.shares[1] for e in own)]))
    rows = [
        {
            "sentence": one.kind,
            "prompts": one.prompts,
            "change in the share": with_interval(one.change, "+.2f"),
            "w": number(one.w),
            "shuffled": number(one.null_w),
            "p": number(one.p, ".2g"),
        }
        for one in pooled
    ]
    largest = sorted(effects, key=lambda one: -one.w)[:8]
    caption = (
        "The share of continuations with the outcome, before and after. w is Cohen's effect size, from 0 to 1; 95% of "
        "shuffled outcomes stay within the next column. q is a p-value corrected for the number of sentences."
    )
    return [
        _verdict(written, pooled),
        *([Curves(curves, "sentences kept", "share with the outcome", y_range=(-0.03, 1.03))] if curves else []),
        *([Table.of(rows, "Over all prompts")] if rows else []),
        _table(largest, "Largest effects", caption),
        *([Fold("Every sentence", [_table(effects)])] if effects[len(largest) :] else []),
    ]


def _verdict(written: list[SentenceEffect], pooled: list[PooledEffect]) -> Verdict:
    said = [
        f"{'injecting' if one.kind == 'injected' else 'removing'} the sentence moves the outcome's share by "
        f"{one.change.value:+.2f} (Cohen's w = {one.w:.2f}, against {one.null_w:.2f} for shuffled outcomes)"
        for one in pooled
    ]
    if written:
        top = min(written, key=lambda one: (one.q, -one.w))
        said.append(
            f"sentence {top.sentence} of prompt {top.prompt}, {quoted(_short(top.text))}, matters most: it takes the "
            f"outcome from {number(top.shares[0], '.0%')} to {number(top.shares[1], '.0%')} "
            f"(Cohen's w = {top.w:.2f}, against {top.null_w:.2f} for shuffled outcomes; corrected p = {top.q:.2g})"
        )
    if not said:
        return Verdict(None, "No sentence had judged continuations on both sides.")
    beats = any(one.p * len(pooled) <= ALPHA for one in pooled) or any(one.q <= ALPHA for one in written)
    text = "; ".join(said)
    return Verdict(beats, f"{text[0].upper()}{text[1:]}.")


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 1]}…"


def _table(effects: list[SentenceEffect], title: str = "", caption: str = "") -> Table:
    rows = [
        {
            "prompt": one.prompt,
            "sentence": f"{one.sentence}{f', {one.kind}' * (one.kind != 'written')}",
            "text": _short(one.text),
            "outcome": " to ".join(number(share, ".0%") for share in one.shares),
            "w": number(one.w),
            "shuffled": number(one.null_w),
            "q": number(one.q, ".2g"),
        }
        for one in effects
    ]
    return Table.of(rows, title, caption)
