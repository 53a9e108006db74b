"""`Prompt`, and the conversion of strings, ids, chats and tokenizer outputs into prompts."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

from interp.engine.prompts.audio import Audio
from interp.errors import InterpError, suggest

Message = Mapping[str, Any]
Content = str | Sequence[int] | Sequence[Message] | Any
Answer = str | int | Sequence[str | int]
Score = Literal["first", "sequence"]


class AssumedId(int):
    """An answer that is a whole number, from a column whose name does not say that it holds token ids."""


@dataclass(frozen=True)
class Prompt:
    """`Prompt("The capital of France is", answer=" Paris", contrast=" Rome")`: an input, and what to score."""

    text: Content
    """A string, token ids (fed unchanged) or chat messages; or the image, sound or tensor that a model reads."""
    answer: Answer | None = None
    """The expected continuation, with its leading space, or a token id. A list means alternatives."""
    contrast: Answer | None = None
    """The continuation to compare the answer against."""
    corrupt: Content | None = None
    """A counterpart in which the answer no longer follows."""
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Named ranges `(start, end)` of characters: of the last message in a chat, of tokens among ids. A substring,
    as in `{"subject": "Eiffel Tower"}`, stands for its range."""
    _: KW_ONLY
    corrupt_spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Where the spans lie in `corrupt`. Needed only where comparing the two texts cannot tell."""
    score: Score | None = None
    """How to score an answer of several tokens: by its `first` token, or as a whole `sequence`."""
    verbatim: bool = False
    """Take the answer as typed, even where a space seems to be missing or doubled."""
    chat: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as `{"enable_thinking": False}`."""
    group: str | int | None = None
    """The kind of prompt that it is, for analyzers that report by group."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", _content(self.text))
        if self.corrupt is not None:
            object.__setattr__(self, "corrupt", _content(self.corrupt))
        for name in ("answer", "contrast"):
            object.__setattr__(self, name, _answer(name, _plain(getattr(self, name))))
        if self.score not in (None, "first", "sequence"):
            raise InterpError(f"`score` is 'first' or 'sequence', not {self.score!r}.")
        if self.contrast is not None and self.answer is None:
            raise InterpError(f"The contrast {self.contrast!r} needs an answer to be compared with.")
        object.__setattr__(self, "chat", checked_chat(self.chat))
        for name, content in (("spans", self.text), ("corrupt_spans", self.corrupt)):
            object.__setattr__(self, name, _spans(getattr(self, name) or {}, content))


def as_prompts(inputs: Any, pad_id: int | None = None) -> list[Prompt]:
    """One `Prompt` for each input. A list of ints or of messages is one prompt, not several."""
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        return _unpadded(inputs, pad_id)
    inputs = _plain(inputs)
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [_one(inputs)]
    items = [_plain(item) for item in inputs]
    if not items:
        raise InterpError("There are no prompts: the list is empty.")
    if _is_chat(items):
        return [Prompt(items)]
    items = [items] if _is_ids(items) else items
    if all(_is_ids(item) for item in items):
        _refuse_padding(items, pad_id)
    return [_one(item) for item in items]


def names_a_file(text: object) -> bool:
    """Whether what was given as a prompt is surely meant as a file of prompts, existing or not."""
    if not isinstance(text, str):
        return False
    name = text.lower().removesuffix(".gz")
    if name.endswith((".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")) and len(text.split()) == 1:
        return True
    return name.endswith((".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".json", ".txt")) and os.path.isfile(text)


def checked_chat(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, Mapping | None):
        raise InterpError(
            f"`chat` is a dict of arguments for the chat template, not {arguments!r}. Messages need none."
        )
    return dict(arguments or {})


def _one(item: Any) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if not isinstance(item, Mapping):
        return Prompt(item)
    if "role" in item:
        return Prompt([item])
    fields = [name for name in Prompt.__dataclass_fields__ if name != "_"]
    for key in item:
        if key not in fields:
            raise InterpError(f"A prompt has no field {key!r}.{suggest(str(key), fields)}")
    if "text" not in item:
        raise InterpError(f"A prompt needs a 'text', but this one has only {list(item)}.")
    return Prompt(**item)


def _unpadded(encoding: Mapping[str, Any], pad_id: int | None) -> list[Prompt]:
    """The real tokens of a tokenizer's output, whichever side it padded."""
    ids, mask = _plain(encoding["input_ids"]), _plain(encoding.get("attention_mask"))
    if np.any([np.any(row) for row in _plain(encoding.get("token_type_ids")) or ()]):
        raise InterpError(
            "These `token_type_ids` mark a second segment, which interp's calls would not tell the model of. Call "
            "`model.module` yourself, inside `model.watch` or `model.edit`."
        )
    if mask is None:
        return as_prompts(ids, pad_id)
    if _is_ids(ids):
        ids, mask = [ids], [mask]
    if [len(row) for row in ids] != [len(row) for row in mask]:
        raise InterpError("`input_ids` and `attention_mask` have different shapes.")
    return [
        Prompt([token for token, real in zip(row, flags, strict=True) if real])
        for row, flags in zip(ids, mask, strict=True)
    ]


def _refuse_padding(rows: list[Sequence[int]], pad_id: int | None) -> None:
    """Equally long rows that begin or end with unequal runs of the padding token were padded."""
    if pad_id is None or len({len(row) for row in rows}) > 1:
        return
    for side, step in (("left", 1), ("right", -1)):
        runs = {next((i for i, t in enumerate(row[::step]) if t != pad_id), len(row)) for row in rows}
        if len(runs) > 1:
            raise InterpError(
                f"These token ids look padded on the {side} with token {pad_id}, and the model would read the "
                "padding as text. Pass {'input_ids': ids, 'attention_mask': mask}, or the rows without their "
                "padding. If every token is meant, pass a mask of ones."
            )
        if (run := runs.pop()) > 1:  # one could be BOS or EOS
            raise InterpError(
                f"These token ids have {run} of the padding token {pad_id} on the {side}, which the model would read "
                "as text. Pass {'input_ids': ids, 'attention_mask': mask}, with a mask of ones if every token is meant."
            )


def _plain(value: Any) -> Any:
    """Tensors, arrays and series as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple | range) and len(value) > 0 and all(map(_is_id, value))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(m, Mapping) and "role" in m for m in value)


def is_opaque(value: Any) -> bool:
    """Whether a value is a non-text input: a path, an image, a sound, or tensors other than ids."""
    if isinstance(value, tuple | Mapping):
        return any(hasattr(part, "shape") for part in (value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "ndim"):
        return value.ndim > 1 or "float" in str(value.dtype) or "int16" in str(value.dtype)
    return isinstance(value, os.PathLike | Audio) or hasattr(value, "getbands")


def _content(value: Any) -> Content:
    if is_opaque(value):
        return value
    value = _plain(value)
    if isinstance(value, str | list | tuple) and len(value) == 0:
        raise InterpError("A prompt is empty. Give it text; to run on a BOS token alone, pass that token's id.")
    if isinstance(value, str):
        return value
    if _is_ids(value):
        return [int(token) for token in value]
    if _is_chat(value):
        return [dict(message) for message in value]
    raise InterpError(
        f"A prompt is a string, token ids or chat messages with a 'role' and a 'content', not {value!r:.80}."
    )


def _answer(name: str, value: Any) -> Answer | None:
    if value is None:
        return None
    several = isinstance(value, list | tuple | range)
    options = list(value) if several else [value]
    if not options or not all((isinstance(option, str) and option) or _is_id(option) for option in options):
        raise InterpError(f"The {name} is a non-empty string, a token id or a list of these, not {value!r:.80}.")
    options = [option if isinstance(option, str | AssumedId) else int(option) for option in options]
    return options if several else options[0]


def _spans(spans: Any, content: Content) -> dict[str, tuple[int, int]]:
    if not isinstance(spans, Mapping):
        raise InterpError(
            f"`spans` maps names to substrings or to (start, end), such as {{'S2': (38, 42)}}, not {spans!r:.80}."
        )
    spans = {name: _find(name, span, content) if isinstance(span, str) else span for name, span in spans.items()}
    for name, span in spans.items():
        if not (isinstance(name, str) and _is_ids(span) and len(span) == 2 and 0 <= span[0] < span[1]):
            raise InterpError(f"The span {name!r} must be (start, end) with 0 <= start < end, not {span!r}.")
    return {name: (int(start), int(end)) for name, (start, end) in spans.items()}


def _find(name: str, substring: str, content: Content) -> tuple[int, int]:
    """Where it stands as whole words, or else anywhere. It must be there once."""
    last = content[-1] if content is not None and _is_chat(content) else None
    text = last.get("content") if isinstance(last, Mapping) else content
    if not isinstance(text, str) or not substring.strip():
        raise InterpError(f"The span {name!r} is a substring, {substring!r}, so it needs some text to be found in.")
    literal = re.escape(substring)
    before, after = r"(?<!\w)" * substring[0].isalnum(), r"(?!\w)" * substring[-1].isalnum()
    for pattern in (f"{before}{literal}{after}", literal):
        found = [match.span(1) for match in re.finditer(f"(?=({pattern}))", text)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InterpError(
                f"The span {name!r}, {substring!r}, is in {text!r:.80} {len(found)} times. Give the one that you mean "
                f"as its characters: {' or '.join(map(str, found[:4]))}."
            )
    raise InterpError(f"The span {name!r}, {substring!r}, is not in {text!r:.80}.")
