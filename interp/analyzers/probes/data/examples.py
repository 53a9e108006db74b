"""A sequence that a probe learns from: its tokens, its spans, and what a user's function sees of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.analyzers.probes.data.spans import Spans
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError, suggest
from interp.inputs import read_name


@dataclass(frozen=True)
class Reply:
    """A model's reply, as it is passed to a function given as `label` or `answer_from`."""

    prompt: str
    """The text as it was given, or a chat's last user message."""
    text: str
    """All that the model wrote, reasoning included."""
    answer: str
    """The part after the reasoning."""
    finished: bool = True
    """False if generation was cut off by `max_new_tokens`."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """The columns of its row."""


@dataclass(frozen=True)
class Example:
    """One sequence to learn from, with its spans and label."""

    ids: list[int]
    spans: Spans
    reply: Reply
    where: str
    index: int
    """Of its row in the data."""
    label: bool = False

    @property
    def before_answer(self) -> int:
        """How many tokens there are up to the end of the reasoning."""
        return self.spans.reasoning.stop if self.spans.reasoning else len(self.spans.prompt)

    @property
    def identity(self) -> str:
        """The prompt, whatever its case and spacing. Examples that share one are never split apart."""
        return " ".join(self.reply.prompt.casefold().split()) or str(self.ids[: len(self.spans.prompt)])

    @property
    def group(self) -> str | None:
        return read_name(self.reply.row.get("group"))

    def tokenized(self, end: int | None = None) -> Tokenized:
        """Edits treat the reply as generated tokens, as they did when it was written."""
        ids = self.ids[:end]
        return Tokenized(Prompt(ids), ids, None, {}, forced=max(len(ids) - len(self.spans.prompt), 0))


def digest(text: str) -> int:
    """What an artifact remembers of a text or a group that it was fitted on."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)


def column(examples: Sequence[Example], name: str, setting: str) -> list[Any]:
    for example in examples:
        if name not in example.reply.row:
            raise InterpError(
                f"{example.where} has no value in the column {name!r}, which `{setting}` names."
                f"{suggest(name, example.reply.row)}"
            )
    return [example.reply.row[name] for example in examples]


def visible(model: Model | None, examples: Sequence[Example], ends: Sequence[int] | None = None) -> list[str]:
    """The text of each example's first `ends` tokens. Where nothing can spell them, each id is a word."""
    ends = [len(example.ids) for example in examples] if ends is None else ends
    cut = [example.ids[:end] for example, end in zip(examples, ends, strict=True)]
    if model is not None and model.tokenizer is not None:
        return [model.vocabulary.decode(ids) for ids in cut]
    if all(isinstance(e.reply.row.get("text"), str) and ids == e.ids for e, ids in zip(examples, cut, strict=True)):
        return [example.reply.row["text"] for example in examples]
    return [" ".join(map(str, ids)) for ids in cut]
