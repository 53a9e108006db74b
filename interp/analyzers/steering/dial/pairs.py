"""Pairs of continuations, and how much a model prefers the positive one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.data import Data
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.passages import Passage, refuse_joined_words, text_ids
from interp.analyzers.steering.scoring import PassageScorer
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError, located
from interp.inputs import SPLIT_COLUMNS, USUAL_NAMES, Row, read_groups, require_columns
from interp.stats import Floats, leaked, linked_groups, split_parts, stated_split

_COLUMNS = {"positive": ("chosen",), "negative": ("rejected",), "text": USUAL_NAMES["text"], **SPLIT_COLUMNS}
_SIDES = ("positive", "negative")
_LEAST = 2


@dataclass(frozen=True)
class PreferencePair:
    """A preferred and a dispreferred continuation of one prompt."""

    positive: Passage
    negative: Passage


class PreferencePairs(NamedTuple):
    """The pairs of the training and test sets."""

    training: list[PreferencePair]
    test: list[PreferencePair]
    cautions: list[str]


def read_pairs(model: Model, data: Data, most_tested: int, seed: int) -> PreferencePairs:
    """Training and test share no group and no continuation and, unless a caution says so, no prompt."""
    rows = list(data.rows(_COLUMNS))
    require_columns(rows, ["negative"], "and each row needs a `positive` and a `negative` continuation.")
    pairs = [_pair(model, row) for row in rows]
    keys: dict[str, Sequence[Any]] = {
        "group": read_groups(rows) or range(len(rows)),
        **{f"{side} continuation": [getattr(pair, side) for pair in pairs] for side in _SIDES},
    }
    prompts = [
        pair.positive.ids[: pair.positive.start] if "text" in row.values else index
        for index, (pair, row) in enumerate(zip(pairs, rows, strict=True))
    ]
    if (sides := stated_split(rows, keys, validates=False)) is None:
        share = min(0.25, most_tested / len(pairs))
        for linked in (linked_groups(*keys.values(), prompts), linked_groups(*keys.values())):
            sides = split_parts(linked.tolist(), (1 - share, share), seed)
            if min(map(sides.count, ("train", "test"))) >= _LEAST:
                break  # or else a few fixed prompts carry all the pairs, and must be shared
    assert sides is not None
    training, test = ([p for p, side in zip(pairs, sides, strict=True) if side == own] for own in ("train", "test"))
    if min(len(training), len(test)) < _LEAST:
        raise InterpError(
            f"DIAL needs at least {_LEAST} pairs to train on and {_LEAST} to test on, but these {len(pairs)} rows give "
            f"{len(training)} and {len(test)}. Give more pairs, in more groups: a few hundred work well."
        )
    shared = leaked(prompts, sides).sum()
    caution = (
        f"{shared} of the {len(test)} test pairs have a `text` that was trained on, so they test new continuations "
        "and not new prompts."
    )
    return PreferencePairs(training, test, [caution] if shared else [])


@dataclass(frozen=True)
class PreferenceScores:
    """Under one steer: each pair's log p(positive) - log p(negative), both sides' losses, and the largest change."""

    gaps: Floats
    losses: list[float]
    largest: float


class Preference:
    """Scores some pairs under any steers."""

    def __init__(self, model: Model, pairs: Sequence[PreferencePair], site: str) -> None:
        self._scorer = PassageScorer(model, [side for pair in pairs for side in (pair.positive, pair.negative)], [site])

    def __call__(self, steers: Sequence[Steer | None]) -> list[PreferenceScores]:
        effects = []
        for scores in self._scorer.score(steers):
            sums: Float[Tensor, "pair side"] = scores.logprob.double().sum(1).view(-1, 2)
            losses = -scores.mean(scores.logprob).view(-1, 2).mean(0)
            effects.append(PreferenceScores((sums[:, 0] - sums[:, 1]).numpy(), losses.tolist(), scores.largest))
        return effects


def _pair(model: Model, row: Row) -> PreferencePair:
    given = row.values.get("text", _start(model, row))
    with located(row.where):
        (prompt,) = model.tokenize(Prompt(given))
        pair = PreferencePair(*(_passage(model, prompt, row, side) for side in _SIDES))
        model.tokenize([pair.positive.fed(), pair.negative.fed()])  # refuses what is past the context
    return pair


def _passage(model: Model, prompt: Tokenized, row: Row, side: str) -> Passage:
    given = row.values[side]
    if not isinstance(given, str) or model.tokenizer is None or "text" not in row.values:
        return Passage.of(prompt.ids, text_ids(model, given, repr(side)))
    refuse_joined_words(prompt.text or "", given, repr(side))
    ids, start = model.vocabulary.joined(prompt, given)
    if not start:
        raise InterpError(f"The text and {side!r} begin with one token, so nothing predicts it. Give a longer text.")
    return Passage(tuple(ids), start)


def _start(model: Model, row: Row) -> list[int]:
    tokens = (getattr(model.tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    start = [token for token in tokens if token is not None][:1]
    if not start and "text" not in row.values:
        raise InterpError(f"{row.where} has no 'text', and this model has no start token to stand in for a prompt.")
    return start
