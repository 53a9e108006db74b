"""From prompts to strata of facts that a model knows, and to pairs that are balanced by answer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from random import Random
from typing import TypeVar

from interp.analyzers.counterfactual.pairs import Pair, Pairs, make_pairs
from interp.engine import Model, Prompt, Tokenized, at_once, slices
from interp.errors import InterpError
from interp.inputs.fact_files import Fact
from interp.progress import progress_bar

Item = TypeVar("Item")

_NO_SUBJECT = "X"


@dataclass(frozen=True, eq=False)
class Case:
    """One fact, as a model reads it."""

    index: int
    prompt: Tokenized
    answer: list[int]
    before: str
    subject: str
    after: str
    relation: str
    stratum: str | None

    def about(self, subject: str) -> str:
        return self.before + subject + self.after


def read_cases(model: Model, prompts: Sequence[Prompt], drop_bad: bool) -> tuple[list[Case], Pairs]:
    for index, prompt in enumerate(prompts):
        if not (isinstance(prompt.text, str) and "subject" in prompt.spans and isinstance(prompt.answer, str)):
            raise InterpError(
                f"Prompt {index} is not a fact: a text with the span 'subject' and one answer. Read facts from a file "
                "with the columns template, subject and answer, or draw them with --task facts."
            )
    whole = [replace(prompt, contrast=None, corrupt=None, corrupt_spans={}, score="sequence") for prompt in prompts]
    checked = make_pairs(model, whole, needs=("answer",), sequences=True, drop_bad=drop_bad)
    # A repeat could fall into both halves of the split.
    unique = {tuple(pair.clean.ids): pair for pair in reversed(checked.kept)}
    return [_case(pair) for pair in sorted(unique.values(), key=lambda pair: pair.index)], checked


def _case(pair: Pair) -> Case:
    prompt = pair.clean.prompt
    text, (start, end) = str(prompt.text), prompt.spans["subject"]
    start += len(text[start:end]) - len(text[start:end].lstrip())
    relation, stratum = (prompt.relation, prompt.stratum) if isinstance(prompt, Fact) else (None, None)
    parts = text[:start], text[start:end], text[end:]
    return Case(
        pair.index, pair.clean, pair.answers.answer[0], *parts, relation or f"{parts[0]}{{}}{parts[2]}", stratum
    )


def known(model: Model, cases: Sequence[Case]) -> set[Case]:
    """Those whose whole answer greedy decoding gives."""
    found, ordered = set(), sorted(cases, key=lambda case: len(case.prompt) + len(case.answer))
    with progress_bar(len(cases), "known facts", "fact") as bar:
        longest = max((len(case.answer) for case in cases), default=1)
        for rows in slices(len(cases), at_once(model.vocabulary.logit_bytes * longest)):
            chunk = ordered[rows]
            forced = [case.prompt.continued(case.answer[:-1]) for case in chunk]
            top = model.capture(forced, "logits", at=["predicting"])["logits"].argmax(-1).tolist()
            found |= {case for case, ids in zip(chunk, top, strict=True) if ids[: len(case.answer)] == case.answer}
            bar.update(len(chunk))
    return found


def without_subject(model: Model, cases: Sequence[Case]) -> tuple[set[Case], set[Case]]:
    """With a meaningless subject, the facts whose first answer token is the likeliest of all tokens, and those
    where it is the likeliest among the relation's answers."""
    of_all, of_answers = set(), set()
    for relation in grouped(cases, lambda case: case.relation).values():
        answers = sorted({case.answer[0] for case in relation})
        for text, members in grouped(relation, lambda case: case.about(_NO_SUBJECT)).items():
            (logits,) = model.capture(text, "logits", at=-1)["logits"]
            top, favourite = int(logits.argmax()), answers[int(logits[answers].argmax())]
            of_all |= {case for case in members if case.answer[0] == top}
            of_answers |= {case for case in members if case.answer[0] == favourite}
    return of_all, of_answers


def choose_donors(cases: Sequence[Case], facts: int, donors: int, random: Random) -> dict[Case, list[Case]]:
    """Up to `facts` facts, each with up to `donors` of its relation whose answers begin with another token."""
    relations = grouped(cases, lambda case: case.relation)
    chosen: dict[Case, list[Case]] = {}
    for case in _in_turns(cases, random):
        others = [d for d in relations[case.relation] if d.answer[0] != case.answer[0] and d.subject != case.subject]
        if others:
            chosen[case] = _in_turns(others, random)[:donors]
        if len(chosen) == facts:
            break
    return chosen


def halves(cases: Sequence[Case], random: Random) -> tuple[list[int], list[int]]:
    """Indexes of two halves that split each answer's facts evenly, and share no subject."""
    subjects = list(grouped(range(len(cases)), lambda i: cases[i].subject).values())
    random.shuffle(subjects)
    ordered = list(chain(*grouped(subjects, lambda same: cases[same[0]].answer[0]).values()))
    return list(chain(*ordered[::2])), list(chain(*ordered[1::2]))


def answer_weights(cases: Sequence[Case]) -> list[float]:
    """Weights under which every answer counts equally."""
    counts = Counter(case.answer[0] for case in cases)
    return [1 / counts[case.answer[0]] for case in cases]


def grouped(items: Sequence[Item], key: Callable[[Item], Hashable]) -> dict[Hashable, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _in_turns(cases: Sequence[Case], random: Random) -> list[Case]:
    """Shuffled, with the answers taking turns, so that any first few are as balanced as the data allow."""
    queues = grouped(random.sample(list(cases), len(cases)), lambda case: case.answer[0]).values()
    return [case for turn in zip_longest(*queues) for case in turn if case is not None]
