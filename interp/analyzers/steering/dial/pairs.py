"""Pairs of continuations, and how much a model prefers the positive one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.data import Data
from interp.analyzers.steering.passages import Passage, groups_of, splits_of, text_ids
from interp.analyzers.steering.scoring import Scorer
from interp.analyzers.steering.steer import Steer
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError
from interp.inputs import USUAL_NAMES, Row
from interp.stats import linked_groups, split_groups

_COLUMNS = {"positive": ("chosen",), "negative": ("rejected",), "text": USUAL_NAMES["text"], "group": (), "split": ()}
_SIDES = ("positive", "negative")
_LEAST = 2


@dataclass(frozen=True)
class Pair:
    positive: Passage
    negative: Passage


def read_pairs(model: Model, data: Data, most_tested: int, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Pairs to train on, and pairs to test on. The two share no group and no continuation."""
    rows = list(data.rows(_COLUMNS))
    pairs = [_pair(model, row) for row in rows]
    if (splits := splits_of(rows)) is None:
        linked = linked_groups(groups_of(rows), [pair.positive for pair in pairs], [pair.negative for pair in pairs])
        share = min(0.25, most_tested / len(pairs))
        splits = [("fit", "test")[part] for part in split_groups(linked.tolist(), (1 - share, share), seed)]
    # Nothing is chosen by validation, so those rows are kept from both.
    training, test = ([p for p, split in zip(pairs, splits, strict=True) if split == own] for own in ("fit", "test"))
    if min(len(training), len(test)) < _LEAST:
        raise InterpError(
            f"DIAL needs at least {_LEAST} pairs to train on and {_LEAST} to test on, but these {len(pairs)} rows give "
            f"{len(training)} and {len(test)}. Give more pairs, in more groups: a few hundred work well."
        )
    return training, test


class Preference:
    """Called with steers, it gives each one's `gaps`, log p(positive) - log p(negative), for every pair."""

    def __init__(self, model: Model, pairs: Sequence[Pair], site: str) -> None:
        self._scorer = Scorer(model, [side for pair in pairs for side in (pair.positive, pair.negative)], [site])

    def __call__(self, steers: Sequence[Steer | None]) -> list[dict[str, Any]]:
        effects = []
        for scores in self._scorer.score(steers):
            sums: Float[Tensor, "pair side"] = scores.logprob.double().sum(1).view(-1, 2)
            losses = -scores.mean(scores.logprob).view(-1, 2).mean(0)
            effects.append({"gaps": sums[:, 0] - sums[:, 1], "losses": losses, "largest": scores.largest})
        return effects


def _pair(model: Model, row: Row) -> Pair:
    if "negative" not in row.values:
        raise InterpError(f"{row.where} has no 'negative'. Each row needs a `positive` and a `negative` continuation.")
    given = row.values.get("text", _start(model, row))
    try:
        (prompt,) = model.tokenize(Prompt(given))
        pair = Pair(*(Passage.of(prompt.ids, _continuation(model, prompt, row, side)) for side in _SIDES))
        model.tokenize([pair.positive.fed(), pair.negative.fed()])  # refuses what is past the context
    except InterpError as error:
        raise InterpError(f"{row.where}: {error}") from None
    return pair


def _continuation(model: Model, prompt: Tokenized, row: Row, side: str) -> list[int]:
    given = row.values[side]
    if not isinstance(given, str) or prompt.text is None:
        return text_ids(model, given, repr(side))
    if prompt.text[-1].isalnum() and given[0].isalnum() and (prompt.text[-1] + given[0]).isascii():
        raise InterpError(
            f"{side!r} follows the text as it is written, which would give {prompt.text[-12:] + given[:12]!r}. "
            "Start it with a space."
        )
    asked = replace(prompt, prompt=replace(prompt.prompt, answer=given, score="sequence", verbatim=True))
    return model.answers(asked, sequences=True).answer[0]


def _start(model: Model, row: Row) -> list[int]:
    tokens = (getattr(model.tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    start = [token for token in tokens if token is not None][:1]
    if not start and "text" not in row.values:
        raise InterpError(f"{row.where} has no 'text', and this model has no start token to stand in for a prompt.")
    return start
