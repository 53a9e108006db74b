"""Heads as patterns to look at, the top heads of each kind, and a section for each head that was looked into."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from interp.analyzers.base.result import Result
from interp.report import AttentionPatterns, Block, Fold, Heading, Heatmap, Note, Table, Verdict, quoted, token_at
from interp.stats import Floats

_LISTED = 5
_CLEAR = 0.2
"""A head counts as one of a kind if its score is this far above every head's control."""
_READS = {"q": "queries", "k": "keys", "v": "values"}


@dataclass(frozen=True)
class Written:
    """What a head's OV circuit writes for one source token."""

    position: int
    attention: float
    """From the last token."""
    promotes: list[str]
    logits: list[float]
    own_rank: int
    """Of the source token among those promoted. It is 1 where a head copies."""


@dataclass(frozen=True)
class HeadFindings:
    """On the first prompt."""

    head: str
    why_not: str | None
    """Why its weights cannot be read, if so."""
    ov: list[Written] = field(default_factory=list)
    qk_tokens: list[str] = field(default_factory=list)
    qk: Floats | None = None
    """`[query token, key token]`."""
    composition: dict[str, Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class PromptPatterns:
    heads: list[str]
    weights: Floats
    """`[head, query, key]`, to four decimals."""


@dataclass(frozen=True)
class HeadsFindings:
    scores: dict[str, Floats]
    control: dict[str, Floats]
    sequences: list[list[int]]
    """The repeated tokens that the scores are from."""
    heads: list[HeadFindings]
    patterns: list[PromptPatterns]
    """Of the first prompts."""
    random_composition: float


class HeadsResult(Result[HeadsFindings]):
    """`scores["induction"][layer][head]`, and likewise `previous_token` and `duplicate_token`."""

    def records(self) -> list[dict[str, Any]]:
        scores, control = self.found.scores, self.found.control
        return [
            {"site": f"z.{layer}.{head}", "layer": layer, "head": head}
            | {kind: own[layer, head] for kind, own in scores.items()}
            | {f"{kind}_control": own[layer, head] for kind, own in control.items()}
            for layer, head in np.argwhere(~np.isnan(scores["induction"])).tolist()
        ]

    def findings(self) -> list[Block]:
        found = self.found
        first, *others = map(self._patterns, range(len(found.patterns)))
        maps = [
            Heatmap(
                own,
                range(len(own)),
                range(own.shape[1]),
                "layer\\head",
                f"{_label(kind)} score",
                limit=1,
                unit="attention",
            )
            for kind, own in found.scores.items()
        ]
        return [
            self._verdict(),
            first,
            *(Fold(f"Prompt {index}", [block]) for index, block in enumerate(others, 1)),
            self._kinds(),
            Fold("Every head's scores", maps),
            *(block for head in found.heads for block in self._head(head)),
        ]

    def _verdict(self) -> Verdict:
        found = self.found
        tops = {kind: _largest(own)[0] for kind, own in found.scores.items()}
        clear = [kind for kind, (_, score) in tops.items() if score > np.nanmax(found.control[kind]) + _CLEAR]
        if not clear:
            return Verdict(False, f"No head's score is {_CLEAR} above the controls.")
        named = (f"{_label(kind).lower()} head is {tops[kind][0]} ({tops[kind][1]:.2f})" for kind in clear)
        most = max(np.nanmax(found.control[kind]) for kind in clear)
        return Verdict(True, f"The top {'; the top '.join(named)}; no control is above {most:.2f}.")

    def _patterns(self, prompt: int) -> AttentionPatterns:
        own = self.found.patterns[prompt]
        every = len(own.heads) == np.isfinite(self.found.scores["induction"]).sum()
        caption = "" if every else "This prompt is too long to show every head. Name others as `heads`."
        first = own.heads.index(self.found.heads[0].head)
        return AttentionPatterns(self.tokens(prompt), own.heads, own.weights, "Attention patterns", caption, first)

    def _kinds(self) -> Table:
        found = self.found
        rows = [
            {
                "score": _label(kind),
                "top heads": _listed(own),
                "largest control": f"{np.nanmax(found.control[kind]):.2f}",
            }
            for kind, own in found.scores.items()
        ]
        caption = (
            f"Mean attention in {len(found.sequences[0]) // 2} random tokens that come twice: to the previous token, "
            "to the same token's first copy, and to the token after that. The control is the same where nothing "
            "repeats, or for the previous token uniform attention."
        )
        return Table.of(rows, caption=caption)

    def _head(self, head: HeadFindings) -> list[Block]:
        layer, number = map(int, head.head.split("."))
        scores = ", ".join(
            f"{_label(kind).lower()} {own[layer, number]:.2f}" for kind, own in self.found.scores.items()
        )
        heading = Heading(f"Head {head.head}", scores)
        if head.qk is None:
            return [heading, Note(f"Its weights cannot be read: {head.why_not}.")]
        rows = [
            {
                "source": token_at(self.tokens(0), one.position),
                "attention": f"{one.attention:.2f}",
                "promotes": " ".join(map(quoted, one.promotes)),
                "top logit": f"{one.logits[0]:+.2f}",
                "own rank": f"{one.own_rank:,}",
            }
            for one in head.ov
        ]
        caption = (
            "What it would add to the logits directly, if the last token attended only there. The source token's own "
            "rank is 1 where the head copies it."
        )
        blocks: list[Block] = [heading, Table.of(rows, "What its OV circuit writes", caption)]
        tokens, centred = [*map(quoted, head.qk_tokens)], head.qk - head.qk.mean(1, keepdims=True)
        places = np.transpose(np.unravel_index(np.argsort(-centred, None)[:3], centred.shape))
        pairs = ", ".join(f"{tokens[query]} to {tokens[key]} {centred[query, key]:+.1f}" for query, key in places)
        blocks.append(Note(f"By embeddings alone, its QK circuit matches: {pairs}."))
        caption = "Scores from the embeddings alone, less each row's mean. Later layers mostly read other things."
        blocks.append(Fold("Its QK circuit", [Heatmap(centred, tokens, tokens, "query\\key", caption=caption)]))
        if np.isfinite(head.composition["q"]).any():
            reads = [
                {"its": _READS[kind], "read most from": _listed(own, ".3f")} for kind, own in head.composition.items()
            ]
            caption = f"From the weights alone. Random matrices score {self.found.random_composition:.3f}."
            blocks.append(Table.of(reads, "Composition with earlier heads", caption))
        return blocks


def _label(kind: str) -> str:
    return kind.replace("_", "-").capitalize()


def _largest(scores: Floats) -> list[tuple[str, float]]:
    places = (divmod(int(flat), scores.shape[1]) for flat in np.argsort(-scores, None, "stable")[:_LISTED])
    return [(f"{layer}.{head}", scores[layer, head]) for layer, head in places if np.isfinite(scores[layer, head])]


def _listed(scores: Floats, spec: str = ".2f") -> str:
    return ", ".join(f"{head} ({score:{spec}})" for head, score in _largest(scores))
