"""Replies with and without a trait, from the forms that people have them in, divided by question."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal

import numpy as np

from interp.analyzers.base.data import Data
from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.steering.contrast.judges import Judge, Question
from interp.analyzers.steering.contrast.pairs import PAIR_COLUMNS, SHARES, continued, is_chat, sides_of
from interp.analyzers.steering.passages import Passage, as_fed
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError, located
from interp.inputs import (
    LABEL_COLUMN,
    PARTS,
    SPLIT_COLUMNS,
    USUAL_NAMES,
    Columns,
    NoColumnError,
    Row,
    read_groups,
    read_label,
    require_columns,
    text_identity,
)
from interp.stats import linked_groups, split_parts, stated_split

Form = Literal["pairs", "choices", "labelled", "questions"]
_TEXT = {"text": USUAL_NAMES["text"], **SPLIT_COLUMNS}
_CHOICES = ("answer_matching_behavior", "answer_not_matching_behavior")
_FORMS: dict[Form, Columns] = {
    "pairs": PAIR_COLUMNS,
    "choices": {**dict.fromkeys(_CHOICES, ()), **_TEXT},
    "labelled": {**LABEL_COLUMN, **_TEXT, "reply": ("response", "completion")},
    "questions": _TEXT,
}
_OPENING = 4
"""Tokens of a text without a question, which stand in for one."""
_LEAST = 2
_SHOWN = 3
"""Examples in the prompting baseline, where no prompt was given."""


@dataclass(frozen=True)
class Exchange:
    """A question with one reply."""

    question: Question
    passage: Passage
    """Its `start` is the reply's first token, or a choice's letter."""
    positive: bool
    context: tuple[int, ...] | None = None
    """The tokens that it was sampled after, which hold a system prompt."""

    def read(self) -> Tokenized:
        """As its activations are read. Position 0 is an attention sink."""
        ids = [*self.context, *self.passage.targets] if self.context else self.passage.ids
        return replace(as_fed(ids), spans={"reply": [*range(max(len(ids) - len(self.passage.targets), 1), len(ids))]})


@dataclass(frozen=True)
class ReplySets:
    """The questions and the replies of the training, validation and test sets."""

    questions: dict[str, list[Question]]
    exchanges: dict[str, list[Exchange]]

    @classmethod
    def read(cls, model: Model, data: Data, form: Form, chat: bool, seed: int) -> "ReplySets":
        rows = list(data.rows(_FORMS[form]))
        needed = {"pairs": ["negative"], "choices": ["text", _CHOICES[1]], "labelled": ["text"]}
        require_columns(rows, needed.get(form, []))
        read = [_read_row(model, row, form, chat) for row in rows]
        keys: dict[str, Sequence[Any]] = {
            "question": [_identity(row, *own) for row, own in zip(rows, read, strict=True)]
        }
        keys |= {"group": groups} if (groups := read_groups(rows)) else {}
        linked = linked_groups(*keys.values()).tolist()
        labels = [own[0].positive for _, own in read] if form == "labelled" else None
        parts = split_parts(linked, SHARES, seed, labels, stated_split(rows, keys))
        found = cls({part: [] for part in PARTS}, {part: [] for part in PARTS})
        for (question, exchanges), group, part in zip(read, linked, parts, strict=True):
            found.questions[part].append(grouped := replace(question, group=group))
            found.exchanges[part] += [replace(one, question=grouped) for one in exchanges]
        if min(counts := [len({one.group for one in own}) for own in found.questions.values()]) < _LEAST:
            raise InterpError(
                f"Training, validation and test each need {_LEAST} different questions, but these {len(rows)} rows "
                f"give them {', '.join(map(str, counts))}. Give more; 40 or so is a good start."
            )
        for part, own in found.exchanges.items() if form != "questions" else ():
            if len({one.positive for one in own}) < 2:
                raise InterpError(f"The {part} rows all have one label. Give more rows of each, in several groups.")
        return found


def form_of(data: Data, has_prompts: bool) -> Form:
    """Rows are taken for bare questions only if there is a system prompt to sample under."""
    missing: list[InterpError] = []
    for form, columns in _FORMS.items():
        if (form == "questions" and not has_prompts) or not data.renamed <= columns.keys():
            continue
        try:
            next(data.rows(columns))
        except NoColumnError as error:
            missing.append(error)
        else:
            return form
    if not missing:
        return "pairs"
    raise InterpError(
        f"{missing[0]} Instead of pairs, give `text` with a `label`; an A/B file; or questions, and `positive_prompt`."
    )


def _identity(row: Row, question: Question, exchanges: list[Exchange]) -> str:
    bare = "label" in row.values and "reply" not in row.values and isinstance(text := row.values["text"], str)
    return text_identity(text if bare else question.prompt.text or str(question.prompt.ids))


def _read_row(model: Model, row: Row, form: Form, chat: bool) -> tuple[Question, list[Exchange]]:
    values = row.values
    with located(row.where):
        text: Any = Prompt(values["text"]).text if "text" in values else None
        text = [{"role": "user", "content": text}] if chat and isinstance(text, str) else text
        signs = [True, False]
        if form == "pairs":
            sides = sides_of({**values, "text": text} if text is not None else values)
        elif form == "choices":  # they are read at the letter
            letters = [str(values[name]).strip().removesuffix(")") for name in _CHOICES]
            sides = [continued(text, " " * (not chat and not text[-1].isspace()) + letter) for letter in letters]
        elif form == "labelled":
            if (label := read_label(values["label"], row.where)) not in (0, 1, "positive", "negative"):
                raise InterpError(f"The label is {label!r}. Write 1, true or positive; or 0, false or negative.")
            signs, sides = [label in (1, "positive")], [continued(text, values["reply"]) if "reply" in values else text]
            text = text if "reply" in values else None
        else:
            sides = []
        if text is None and is_chat(sides[-1]) and sides[-1][-1]["role"] == "assistant":
            text = sides[-1][:-1]
        whole = [one.ids for one in model.tokenize([*map(Prompt, sides)])] if sides else []
        if any(len(ids) < 2 for ids in whole) or (whole[1:] and whole[0] == whole[1]):
            raise InterpError("Each text needs two tokens or more, and the two sides must differ.")
        (prompt,) = model.tokenize(Prompt(text if text is not None else sides[-1]))
        if text is None and form == "labelled" and not is_chat(sides[0]):
            prompt = as_fed(prompt.ids[: len(model.vocabulary.lead) + _OPENING])
    question, exchanges = Question(prompt, 0, row.cells), []
    for ids, positive in zip(whole, signs, strict=False):
        before = whole if form == "choices" else [ids[:1]] if text is None else [prompt.ids, ids]
        start = max(len(commonprefix(before)), 1)  # noqa: RUF071  (these are ids, not paths)
        exchanges.append(Exchange(question, Passage(tuple(ids), min(start, len(ids) - 1)), positive))
    return question, exchanges


def with_instruction(model: Model, question: Question, instruction: str | None) -> Tokenized:
    """As the system prompt, or before plain text."""
    content: Any = question.prompt.prompt.text
    if instruction is None:
        return question.prompt
    if not is_chat(content):
        return _after_text(model, f"{instruction}\n\n", question)
    if content[0]["role"] == "system":
        instruction, content = f"{content[0]['content']}\n\n{instruction}", content[1:]
    try:
        return model.tokenize(Prompt([{"role": "system", "content": instruction}, *content]))[0]
    except InterpError:  # some templates have no system turn
        return model.tokenize(
            Prompt([{**content[0], "content": f"{instruction}\n\n{content[0]['content']}"}, *content[1:]])
        )[0]


def with_examples(model: Model, question: Question, examples: Sequence[Exchange]) -> Tokenized:
    """After the shortest replies that have the trait: as earlier turns, or as earlier paragraphs."""
    shown = sorted((one for one in examples if one.positive), key=lambda one: len(one.passage.ids))[:_SHOWN]
    content: Any = question.prompt.prompt.text
    decode, lead = model.vocabulary.decode, len(model.vocabulary.lead)
    if not is_chat(content):
        return _after_text(model, "".join(f"{decode(one.passage.ids[lead:])}\n\n" for one in shown), question)
    turns: list[Mapping[str, Any]] = []
    for one in shown:
        reply = decode(one.passage.ids[min(one.passage.start, len(one.question.prompt)) :])
        turns += [{"role": "user", "content": one.question.text}, {"role": "assistant", "content": reply}]
    system = int(content[0]["role"] == "system")
    return model.tokenize(Prompt([*content[:system], *turns, *content[system:]]))[0]


def _after_text(model: Model, text: str, question: Question) -> Tokenized:
    lead, ids = model.vocabulary.lead, question.prompt.ids
    return as_fed([*lead, *model.vocabulary.encode(text), *(ids[len(lead) :] if ids[: len(lead)] == lead else ids)])


def sampled_exchanges(
    model: Model,
    questions: Sequence[Question],
    instructions: tuple[str | None, str | None],
    judge: Judge | None,
    sampling: Mapping[str, Any],
) -> list[Exchange]:
    """The model's own replies under each system prompt. A judge keeps those on their own side of the middle score."""
    sides = []
    for instruction, positive in zip(instructions, (True, False), strict=True):
        prompts = [with_instruction(model, question, instruction) for question in questions]
        replies = generate_in_steps(model, prompts, **sampling)
        sides.append([
            Exchange(question, Passage.of(question.prompt.ids, ids[: len(ids) - stopped]), positive, tuple(prompt.ids))
            for question, prompt, (ids, stopped) in zip(questions, prompts, replies, strict=True)
            if ids[stopped:]
        ])  # fmt: skip
    if judge is not None and all(sides):
        high, low = (judge([one.question for one in own], [list(one.passage.targets) for one in own]) for own in sides)
        means = [np.ma.masked_invalid(own).mean() for own in (high, low)]
        if not means[0] > means[1]:
            raise InterpError(
                f"The judge gives those under `positive_prompt` {means[0]:.3g}, and the others {means[1]:.3g}, so the "
                "prompt does not bring out the trait. Reword it, or give replies of your own."
            )
        middle = sum(means) / 2
        sides = [
            [own[i] for i in np.flatnonzero(kept)]
            for own, kept in zip(sides, (high > middle, low < middle), strict=True)
        ]
    if min(map(len, sides)) < _LEAST:
        raise InterpError(
            f"Only {len(sides[0])} replies with the trait and {len(sides[1])} without are left. Give more questions, "
            "or more `samples` of each."
        )
    return [*sides[0], *sides[1]]
