"""Paired prompts, divided so that a test shares neither a group, nor a prompt, nor a template with the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from interp.analyzers.base.data import Data
from interp.analyzers.steering.passages import refuse_joined_words
from interp.engine import Answers, Model, Prompt, Tokenized
from interp.errors import InterpError, located
from interp.inputs import ANSWER_COLUMNS, PARTS, SPLIT_COLUMNS, USUAL_NAMES, Row, read_name, require_columns
from interp.inputs.rows import column_key
from interp.stats import leaked, linked_groups, split_parts, stated_split

PAIR_COLUMNS = {
    "positive": ("high",),
    "negative": ("low",),
    "text": USUAL_NAMES["text"],
    **ANSWER_COLUMNS,
    "item": (),
    "template": (),
    **SPLIT_COLUMNS,
}
SHARES = (0.5, 0.25, 0.25)
_LEAST, _MOST_LEVELS = 2, 48


@dataclass(frozen=True)
class ContrastPair:
    """A positive and a negative prompt, with their answers and factor levels."""

    positive: Tokenized
    negative: Tokenized
    answers: Answers | None
    levels: tuple[str, ...]
    """Of each factor."""
    group: int = 0
    """Shared by the pairs that have a `group`, an `item` or a prompt in common."""

    @property
    def level(self) -> str:
        return " / ".join(self.levels)


@dataclass(frozen=True)
class ContrastPairs:
    """The pairs of the training, validation and test sets."""

    parts: dict[str, list[ContrastPair]]
    factors: list[str]
    left_out: int
    """Rows whose group and template fell in different parts."""
    cautions: list[str]

    @classmethod
    def read(cls, model: Model, data: Data, factors: Sequence[str] | None, seed: int) -> "ContrastPairs":
        named = [column_key(factor) for factor in factors or ()]
        if name := next((name for name in named if name in ("group", "item")), None):
            raise InterpError(
                f"The column {name!r} keeps rows on one side of the split, so it cannot be among the `factors`, whose "
                "levels are spread over all sides. Give that column another name."
            )
        rows = list(data.rows(PAIR_COLUMNS | {factor: () for factor in named if factor not in PAIR_COLUMNS}))
        filled = {name for row in rows for name in row.values}
        answers = ("answer", "contrast") if filled & {"answer", "contrast"} else ()
        require_columns(rows, ("negative", *answers, *named, *sorted(filled & {"group", "item", "template"})))
        pairs = [_pair(model, row, named) for row in rows]
        if len(levels := {pair.level for pair in pairs}) > _MOST_LEVELS:
            raise InterpError(
                f"The `factors` have {len(levels)} levels, each of which would get its own direction, and the limit "
                f"is {_MOST_LEVELS}. To keep related rows in one split, call that column 'group'."
            )
        keys: dict[str, list[Any]] = {
            **{name: [_name(row, name) for row in rows] for name in ("group", "item") if name in filled},
            "positive prompt": [tuple(pair.positive.ids) for pair in pairs],
            "negative prompt": [tuple(pair.negative.ids) for pair in pairs],
        }
        # A few fixed texts may carry all the pairs, and must then be shared.
        texts = [repr(row.values.get("text", index)) for index, row in enumerate(rows)]
        groups = linked_groups(*keys.values(), texts).tolist()
        groups = groups if len(set(groups)) >= _LEAST / min(SHARES) else linked_groups(*keys.values()).tolist()
        pairs = [replace(pair, group=group) for pair, group in zip(pairs, groups, strict=True)]
        cautions = []
        if ends_differ := sum(pair.positive.ids[-1] != pair.negative.ids[-1] for pair in pairs):
            cautions.append(
                f"In {ends_differ} of {len(pairs)} pairs the prompts end in different tokens, so the direction may "
                "only tell those tokens apart. End both with the same suffix."
            )
        templates = [_name(row, "template") for row in rows]
        if stated := stated_split(rows, keys):
            roles = split_parts(groups, SHARES, seed, [pair.level for pair in pairs], stated)
        else:
            roles = _divided(pairs, templates, seed)
        if shared := leaked(texts, roles).sum():
            cautions.append(f"{shared} test pairs continue a `text` that was fitted on, so only their sides are new.")
        wordings = {part: {t for t, role in zip(templates, roles, strict=True) if role == part} for part in PARTS}
        if wordings["test"] <= wordings["train"]:
            cautions.append(
                "The test has new groups but no new wording, so the direction may stand for the words rather than the "
                "condition. Give a column 'template' with three values or more, of which the test has its own."
            )
        parts: dict[str, list[ContrastPair]] = {
            part: [pair for pair, role in zip(pairs, roles, strict=True) if role == part] for part in PARTS
        }
        if min(counts := [len({pair.group for pair in own}) for own in parts.values()]) < _LEAST:
            raise InterpError(
                f"Training, validation and test each need {_LEAST} groups, but these {len(rows)} rows give them "
                f"{', '.join(map(str, counts))}. Rows that share a prompt count as one. Give more groups, each with "
                "several templates."
            )
        return cls(parts, named, roles.count(""), cautions)


def _pair(model: Model, row: Row, factors: Sequence[str]) -> ContrastPair:
    values = row.values
    with located(row.where):
        for name in ("answer", "contrast"):
            if str(values.get(name)).startswith("  "):
                raise InterpError(f"The {name} {values[name]!r:.40} starts with two spaces. Is one after the comma?")
        options: dict[str, Any] = {
            "answer": values.get("answer"),
            "contrast": values.get("contrast"),
            "score": "sequence",
        }
        positive, negative = model.tokenize([Prompt(side, **options) for side in sides_of(values)])
        answers = model.answers(negative, sequences=True) if "answer" in values else None
    if positive.ids == negative.ids:
        raise InterpError(f"{row.where}: the positive and the negative prompt are the same.")
    if min(len(positive), len(negative)) < 2:
        raise InterpError(f"{row.where}: a prompt needs two tokens or more, since position 0 is an outlier.")
    return ContrastPair(positive, negative, answers, tuple(_name(row, factor) for factor in factors))


def sides_of(values: Mapping[str, Any]) -> list[Any]:
    """The two prompts: each side after `text`, unless both hold it already."""
    sides = [Prompt(values[side]).text for side in ("positive", "negative")]
    if "text" not in values:
        return sides
    text = Prompt(values["text"]).text
    return sides if all(_holds(side, text) for side in sides) else [continued(text, side) for side in sides]


def _holds(side: Any, text: Any) -> bool:
    if isinstance(text, str):
        return text in side if isinstance(side, str) else is_chat(side) and text in str(side[0].get("content"))
    return side[: len(text)] == text


def continued(text: Any, side: Any) -> Any:
    """Beside chat messages, a string is the user's turn or the assistant's reply."""
    if isinstance(text, str) and isinstance(side, str):
        refuse_joined_words(text, side, "Each side")
        return text + side
    text = [{"role": "user", "content": text}] if isinstance(text, str) else text
    side = [{"role": "assistant", "content": side}] if isinstance(side, str) else side
    if is_chat(text) != is_chat(side):
        raise InterpError("Token ids can continue only token ids. Give 'text' and both sides in the same form.")
    return text + side


def is_chat(content: Any) -> bool:
    return isinstance(content[0], Mapping)


def _name(row: Row, column: str) -> str:
    return read_name(row.values.get(column)) or ""


def _divided(pairs: Sequence[ContrastPair], templates: Sequence[str], seed: int) -> list[str]:
    """Each row's part, or nothing for a row that must be left out."""
    groups, levels = [pair.group for pair in pairs], [pair.level for pair in pairs]
    keys: list[Sequence[Any]] = [groups]
    if len(set(templates)) >= len(PARTS):
        # Where no group has several templates, its template decides alone, and no row is lost.
        nested = len(set(zip(groups, templates, strict=True))) == len(set(groups))
        keys = [templates] if nested else [groups, templates]
    dealt = zip(*(split_parts(key, SHARES, seed, levels) for key in keys), strict=True)
    return [own[0] if len(set(own)) == 1 else "" for own in dealt]
