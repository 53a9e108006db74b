"""Paired prompts, divided so that a test shares neither an item nor a template with the fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.data import Data
from interp.analyzers.steering.passages import label_of, splits_of
from interp.engine import Answers, Model, Prompt, Tokenized
from interp.errors import InterpError
from interp.inputs import Row
from interp.inputs.rows import column_key
from interp.stats import split_groups

_COLUMNS = {
    "positive": ("high",),
    "negative": ("low",),
    "answer": (),
    "contrast": (),
    "item": (),
    "template": (),
    "split": (),
}
PARTS, _SHARES = ("fit", "validation", "test"), (0.5, 0.25, 0.25)
_LEAST, _MOST_GROUPS = 2, 48


@dataclass(frozen=True)
class Pair:
    positive: Tokenized
    negative: Tokenized
    answers: Answers | None
    item: str
    levels: tuple[str, ...]
    """Of each factor."""

    @property
    def group(self) -> str:
        return " / ".join(self.levels)


@dataclass(frozen=True)
class Pairs:
    parts: dict[str, list[Pair]]
    factors: list[str]
    left_out: int
    """Rows whose item and template fell in different parts."""
    cautions: list[str]

    @classmethod
    def read(cls, model: Model, data: Data, factors: Sequence[str] | None, seed: int) -> "Pairs":
        named = ["group"] if factors is None else [column_key(factor) for factor in factors]
        rows = list(data.rows(_COLUMNS | {factor: () for factor in named if factor not in _COLUMNS}))
        filled = {name for row in rows for name in row.values}
        named = [] if factors is None and "group" not in filled else named
        answers = ("answer", "contrast") if filled & {"answer", "contrast"} else ()
        for name in ("negative", *answers, *named, *sorted(filled & {"item", "template"})):
            for row in (row for row in rows if name not in row.values):
                raise InterpError(f"{row.where} has no {name!r}, which every row here needs.")
        pairs = [_pair(model, row, named) for row in rows]
        if len(groups := {pair.group for pair in pairs}) > _MOST_GROUPS:
            raise InterpError(
                f"There are {len(groups)} groups, each of which would get its own direction, and the limit is "
                f"{_MOST_GROUPS}. To keep related rows in one split, call that column 'item'."
            )

        cautions = []
        if ends_differ := sum(pair.positive.ids[-1] != pair.negative.ids[-1] for pair in pairs):
            cautions.append(
                f"In {ends_differ} of {len(pairs)} pairs the prompts end in different tokens, so the direction may "
                "only tell those tokens apart. End both with the same suffix."
            )
        templates = [label_of(row, "template", "") for row in rows]
        if (splits := splits_of(rows)) is None and len(set(templates)) < len(PARTS):
            cautions.append(
                "With fewer than three values of 'template', the test has new items but no new wording, so the "
                "direction may stand for the words rather than the condition."
            )
        roles = splits or _divided(pairs, templates, seed)
        parts = {part: [pair for pair, role in zip(pairs, roles, strict=True) if role == part] for part in PARTS}
        items = {part: len({pair.item for pair in own}) for part, own in parts.items()}
        if min(items.values()) < _LEAST:
            raise InterpError(
                f"Fitting, validation and test each need {_LEAST} items, but these {len(rows)} rows give them "
                f"{', '.join(map(str, items.values()))}. Give more items, each with several templates."
            )
        return cls(parts, named, roles.count(""), cautions)


def _pair(model: Model, row: Row, factors: Sequence[str]) -> Pair:
    values = row.values
    try:
        for name in ("answer", "contrast"):
            if not isinstance(values.get(name, ""), str):
                raise InterpError(
                    f"The {name} {values[name]!r:.40} is not text. Write it in quotes, with any leading space."
                )
            if values.get(name, "").startswith("  "):
                raise InterpError(f"The {name} {values[name]!r:.40} starts with two spaces. Is one after the comma?")
        options: dict[str, Any] = {
            "answer": values.get("answer"),
            "contrast": values.get("contrast"),
            "score": "sequence",
        }
        positive, negative = model.tokenize([Prompt(values[side], **options) for side in ("positive", "negative")])
        answers = model.answers(negative, sequences=True) if "answer" in values else None
    except InterpError as error:
        raise InterpError(f"{row.where}: {error}") from None
    if positive.ids == negative.ids:
        raise InterpError(f"{row.where}: the positive and the negative prompt are the same.")
    if min(len(positive), len(negative)) < 2:
        raise InterpError(f"{row.where}: a prompt needs two tokens or more, since position 0 is an outlier.")
    item = label_of(row, "item", str(negative.ids))
    return Pair(positive, negative, answers, item, tuple(label_of(row, factor, "") for factor in factors))


def _divided(pairs: Sequence[Pair], templates: Sequence[str], seed: int) -> list[str]:
    """Each row's part, or nothing for a row that must be left out."""
    items, groups = [pair.item for pair in pairs], [pair.group for pair in pairs]
    keys = [items]
    if len(set(templates)) >= len(PARTS):
        # Where no item has several templates, its template decides alone, and no row is lost.
        nested = len(set(zip(items, templates, strict=True))) == len(set(items))
        keys = [list(templates)] if nested else [items, list(templates)]
    dealt = np.stack([split_groups(key, _SHARES, seed, groups) for key in keys])
    return [PARTS[own[0]] if len(set(own)) == 1 else "" for own in dealt.T.tolist()]
