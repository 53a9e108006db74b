"""The sequences that a probe learns from: their tokens and spans, their activations, and their form as plain rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.analyzers.base.functions import call
from interp.analyzers.fitting.activations import Stretch, TokenActivations, vector_sites
from interp.analyzers.probes.data.spans import Spans
from interp.engine import Fingerprint, Model, Prompt, Tokenized
from interp.errors import InterpError, suggest
from interp.inputs import Row, read_label, read_name, text_identity
from interp.store import Store, to_plain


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
        return text_identity(self.reply.prompt) or str(self.ids[: len(self.spans.prompt)])

    @property
    def group(self) -> str | None:
        return read_name(self.reply.row.get("group"))

    def tokenized(self, end: int | None = None) -> Tokenized:
        """Edits treat the reply as generated tokens, as they did when it was written."""
        ids = self.ids[:end]
        return Tokenized(Prompt(ids), ids, None, {}, forced=max(len(ids) - len(self.spans.prompt), 0))


def verdict(function: Callable[..., Any], setting: str, example: Example) -> bool | None:
    value = call(function, setting, example.reply, example.where)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is not None and not (isinstance(value, int | float) and value in (0, 1)):
        raise InterpError(
            f"{example.where}: `{setting}` returned {value!r:.60}. Return True, False, or None to leave it out."
        )
    return None if value is None else bool(value)


def activations_of(
    source: Model | Store, sites: Sequence[str], examples: Sequence[Example], spans: Iterable[range]
) -> TokenActivations:
    """A reader of these positions of each example."""
    pairs = zip(examples, spans, strict=True)
    return TokenActivations(
        source, sites, [Stretch(e.tokenized(span.stop), e.index, span, e.where) for e, span in pairs]
    )


def choose_sites(
    source: Model | Store, given: Sequence[str] | None, default: Callable[[int], Sequence[int]]
) -> list[str]:
    """By default all that a store holds, or the residual after the `default` blocks of a model of that depth."""
    if isinstance(source, Store):
        names = given or source.sites
    elif source.modality != "text" or (given is None and not source.n_layers):
        raise InterpError(f"Probes read the blocks of a Hugging Face text model, and {source.name} is not one.")
    else:
        names = [f"resid_post.{layer}" for layer in default(source.n_layers)] if given is None else given
    if "logits" in (found := vector_sites(source, names)):
        raise InterpError("A probe reads a vector of the model's own at each token, which 'logits' is not.")
    return found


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


SPANS = "token_spans"
"""The column by which such a row is known."""


def as_row(example: Example, tokenizer: str | None) -> dict[str, Any]:
    reply = example.reply
    texts = {"prompt_text": reply.prompt, "reply_text": reply.text, "answer_text": reply.answer}
    described = {"text": example.ids, SPANS: example.spans.to_dict(), **texts, "finished": reply.finished}
    return to_plain({**reply.row, **described, "tokenizer": tokenizer})


def from_row(ids: list[int], columns: Mapping[str, Any], index: int, where: str) -> Example:
    try:
        spans = Spans.from_dict(unpacked(columns[SPANS]))
        if not spans.prompt or max(span.stop for span in vars(spans).values()) > len(ids):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise InterpError(f"{where}: {SPANS!r} is not as `probes.replies` wrote it for these tokens.") from None
    prompt, text, answer = (str(columns.get(f"{part}_text", "")) for part in ("prompt", "reply", "answer"))
    finished = bool(read_label(columns.get("finished", True), where))
    return Example(ids, spans, Reply(prompt, text, answer, finished, columns), where, index)


def tokenizer_of(source: Model | Store) -> str | None:
    """The hash of its vocabulary."""
    return (
        Fingerprint.from_dict(source.fingerprint) if isinstance(source, Store) else Fingerprint.of(source)
    ).tokenizer


def check_tokenizer(rows: Sequence[Row], source: Model | Store) -> None:
    """Under another tokenizer, the ids of such rows are noise that would still give an AUROC."""
    written = [row for row in rows if SPANS in row.others and "tokenizer" in row.others]
    own = tokenizer_of(source) if written else None
    if row := next((row for row in written if own not in (None, row.others["tokenizer"])), None):
        raise InterpError(
            f"{row.where}: `probes.replies` wrote these token ids with another tokenizer than this model's. Make the "
            "rows again with this model."
        )


def unpacked(cell: Any) -> Any:
    """A list or a mapping, which in a CSV file is JSON text. Raises `ValueError` for other text."""
    return json.loads(cell) if isinstance(cell, str) else cell
