"""A description that needs no language model: the few conditions that best tell top pairs from random ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from interp.analyzers.acc.autointerp.pairs import Sample, TokenPair
from interp.report import quoted

_MOST_CONDITIONS, _MOST_TOKENS, _NEAR = 3, 4, 4
_WORTH_ADDING, _WORTH_SAYING = 0.099, 0.3
"""In the share of top pairs matched, minus that of random ones."""


@dataclass(frozen=True)
class Condition:
    """A named test of a token pair."""

    text: str
    holds: Callable[[TokenPair], bool]


@dataclass(frozen=True)
class Rule:
    """A description made of conditions that must all hold."""

    conditions: Sequence[Condition]

    def __str__(self) -> str:
        return ", and ".join(condition.text for condition in self.conditions)

    def __call__(self, example: TokenPair) -> bool:
        return all(condition.holds(example) for condition in self.conditions)


_KINDS: dict[str, Callable[[str], bool]] = {
    "a capitalised word": lambda token: token[:1] == " " and token[1:2].isupper(),
    "a lower-case word": lambda token: token[:1] == " " and token[1:2].islower(),
    "the rest of a word": lambda token: token[:1].islower(),
    "a number": lambda token: token.strip().isdecimal(),
    "punctuation": lambda token: bool(token.strip()) and not any(map(str.isalnum, token)),
}
_RELATIONS = [
    Condition("the source is the first token", lambda e: e.src == 0),
    Condition("the source is the destination itself", lambda e: e.src == e.dest),
    Condition("the source is the token before the destination", lambda e: e.src == e.dest - 1),
    Condition(
        "the source is an earlier copy of the destination",
        lambda e: e.src < e.dest and e.tokens[e.src] == e.tokens[e.dest],
    ),
    Condition(
        "the source follows an earlier copy of the destination",
        lambda e: e.src > 0 and e.tokens[e.src - 1] == e.tokens[e.dest],
    ),
    Condition(f"the source is at most {_NEAR} tokens back", lambda e: e.dest - e.src <= _NEAR),
    Condition(f"the source is more than {_NEAR} tokens back", lambda e: e.dest - e.src > _NEAR),
    Condition(f"the source is among the first {_NEAR} tokens", lambda e: e.src < _NEAR),
    Condition(f"the destination is among the first {_NEAR} tokens", lambda e: e.dest < _NEAR),
]


def learn_rule(sample: Sample) -> Rule | None:
    """Conditions are added greedily. None if no rule tells the two kinds of pair apart."""
    conditions = [*_RELATIONS, *_about("destination", "dest", sample.top), *_about("source", "src", sample.top)]
    holds = np.array([[condition.holds(e) for e in (*sample.top, *sample.random)] for condition in conditions])
    worth = np.repeat([1 / len(sample.top), -1 / len(sample.random)], [len(sample.top), len(sample.random)])
    chosen: list[Condition] = []
    matched, best = np.ones(len(worth), dtype=bool), 0.0
    while len(chosen) < _MOST_CONDITIONS:
        margins = ((holds & matched) @ worth).round(9)
        if margins[index := int(margins.argmax())] < best + _WORTH_ADDING:
            break
        chosen.append(conditions[index])
        matched, best = matched & holds[index], margins[index]
    return Rule(chosen) if best >= _WORTH_SAYING else None


def _about(role: str, end: str, top: Sequence[TokenPair]) -> Iterator[Condition]:
    """About one end's token, and the token before it. Of two that do equally well, the earlier is chosen."""

    def token(example: TokenPair, back: int) -> str:
        position = getattr(example, end) - back
        return example.tokens[position] if position >= 0 else ""

    def test(back: int, passes: Callable[[str], bool]) -> Callable[[TokenPair], bool]:
        return lambda example: passes(token(example, back))

    for back, verb in enumerate(("is", "follows")):
        counts = Counter(token(example, back) for example in top)
        common = [one for one, count in counts.most_common(_MOST_TOKENS) if count > 1 and one]
        for size in range(1, len(common) + 1):
            listed = " or ".join(map(quoted, common[:size]))
            yield Condition(f"the {role} {verb} {listed}", test(back, common[:size].__contains__))
        for kind, passes in _KINDS.items():
            yield Condition(f"the {role} {verb} {kind}", test(back, passes))
    yield Condition(f"the {role} repeats an earlier token", lambda e: token(e, 0) in e.tokens[: getattr(e, end)])


FALSE_DISCOVERIES = 0.05


@dataclass(frozen=True)
class DescriptionScore:
    """How well a description tells top pairs from random ones."""

    accuracy: float
    precision: float | None
    recall: float
    p: float
    """By Fisher's exact test, one-sided."""
    unread: int = 0
    significant: bool = False


def score_calls(top: Sequence[bool | None], random: Sequence[bool | None]) -> DescriptionScore | None:
    """From whether each top pair, and each random one, was said to fit.

    Replies that could not be read are left out, and the two kinds of pair count equally. None if most of one kind are.
    """
    from scipy.stats import fisher_exact

    (hits, misses), (false, right) = table = [[calls.count(True), calls.count(False)] for calls in (top, random)]
    if 2 * (hits + misses) < len(top) or 2 * (false + right) < len(random):
        return None
    recall, false_rate = hits / (hits + misses), false / (false + right)
    return DescriptionScore(
        accuracy=(recall + 1 - false_rate) / 2,
        precision=recall / (recall + false_rate) if hits + false else None,
        recall=recall,
        p=float(fisher_exact(table, alternative="greater").pvalue),
        unread=[*top, *random].count(None),
    )


def significant(scores: Sequence[DescriptionScore | None]) -> list[bool]:
    """By Benjamini and Hochberg's procedure. A signal that was not described counts as a test that failed."""
    from scipy.stats import false_discovery_control

    if not scores:
        return []
    adjusted = false_discovery_control([1.0 if score is None else score.p for score in scores])
    return [bool(p <= FALSE_DISCOVERIES) for p in adjusted.reshape(-1)]
