"""From rows to labelled examples: templates, given replies, the model's own replies, and the user's labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.functions import Function, find_function
from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.base.resuming import depends_on
from interp.analyzers.base.settings import configure
from interp.analyzers.probes.data.examples import (
    SPANS,
    Example,
    Reply,
    as_row,
    check_tokenizer,
    from_row,
    tokenizer_of,
    unpacked,
    verdict,
)
from interp.analyzers.probes.data.forms import filled, named_in
from interp.analyzers.probes.data.spans import Spans
from interp.analyzers.probes.data.transcripts import Transcriber, answer_pattern, has_reply, spoken
from interp.engine import Model, OneDNNMatmul, Prompt, Tokenized
from interp.errors import InterpError, located, suggest
from interp.inputs import LABEL_COLUMN, SPLIT_COLUMNS, USUAL_NAMES, Row, read_label
from interp.store import Store, to_plain

Label = str | int
_MISSING = re.compile(r"(?i:n/?a|n\.a\.|<na>|nan|null|nil|unknown|missing|unlabell?ed)|None|\\N|\?+|-+|\.")
"""How tables spell a missing value. In lower case, `none` is a usual name of a class."""


def column_labels(rows: Sequence[Row], chosen: tuple[Label, ...] | Label | None) -> list[bool]:
    if missing := [row for row in rows if "label" not in row.values]:
        if len(missing) == len(rows):
            raise InterpError(
                f"The data have no column 'label', only {', '.join([*rows[0].values, *rows[0].others])}. Name it "
                "(--column label=NAME, or columns={'label': NAME}), or give a function as the setting `label`."
            )
        raise InterpError(
            f"{missing[0].where}: the label is missing, as it is in {len(missing):,} of {len(rows):,} rows. "
            "Fill them in, or remove those rows."
        )
    labels = [read_label(row.values["label"], row.where) for row in rows]
    classes = Counter(labels)
    listed = ", ".join(f"{name!r} ({count:,})" for name, count in classes.most_common(8))
    listed += ", ..." if len(classes) > 8 else ""
    if chosen is None and len(classes) > 1 and not classes.keys() <= {0, 1}:
        odd = next(row for row, label in zip(rows, labels, strict=True) if label not in (0, 1))
        raise InterpError(
            f"{odd.where}: the label {odd.values['label']!r} is not true or false. The classes are {listed}. "
            "Say which to detect, as in positive=NAME."
        )
    given = [1] if chosen is None else chosen if isinstance(chosen, tuple) else [chosen]
    positive = [read_label(name, "`positive`") for name in given]
    if len(classes) == 1 or classes.keys() <= set(positive):
        raise InterpError(f"There is one class only, and a probe needs two to tell apart. The labels: {listed}.")
    for name in positive:
        if name not in classes:
            raise InterpError(f"No label is {name!r}.{suggest(str(name), map(str, classes))} They are {listed}.")
    folded = {str(name).casefold() for name in positive}
    for name in (name for name in classes if name not in positive):
        where = rows[labels.index(name)].where
        if str(name).casefold() in folded:
            raise InterpError(f"{where}: the label {name!r} differs from a positive one only in case. Spell it alike.")
        if _MISSING.fullmatch(str(name)) and not (name == "-" and "+" in classes):
            raise InterpError(
                f"{where}: the label {name!r} marks a missing value, in {classes[name]:,} of {len(rows):,} rows, and "
                "would be trained on as negative. Fill them in or remove them; if it is a class, rename it."
            )
    return [label in positive for label in labels]


COLUMNS = {"text": USUAL_NAMES["text"], **LABEL_COLUMN, **SPLIT_COLUMNS, "response": ("reply", "completion")}


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """The settings of every analyzer here that learns from labelled text."""

    positive: tuple[Label, ...] | Label | None = None
    """The class or classes to detect, where the labels are not true and false."""
    template: str | None = None
    """Makes each text from its row's columns: `"{text}\\n{solution}\\nIs there an error?"`."""
    chat: bool = False
    """Whether each text is a user's turn in the chat template."""
    label: Function | None = None
    """Gives each `Reply` True, False, or None to leave it out. Rows without a reply get the model's own."""
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 0.0
    samples: PositiveInt = 1
    """Replies to generate for each row."""
    think_tags: tuple[str, str] | None = None
    """What a reply writes before and after its reasoning. By default, what the chat template does."""
    answer_marker: str | None = None
    """A regular expression whose first match in a reply starts the answer, such as `"####|The answer is"`."""
    answer_from: Function | None = None
    """Or a function from a `Reply` to the index in its `text` where the answer starts."""
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        answer_pattern(self.answer_marker, self.answer_from)
        if self.template is not None:
            named_in(self.template)
        if not all(self.think_tags or ()):
            raise InterpError("`think_tags` are two strings that are not empty, such as <think> and </think>.")
        if self.samples > 1 and not self.temperature:
            raise InterpError(f"Greedy decoding would give one reply {self.samples} times. Set a `temperature`.")
        if self.label is not None and self.positive is not None:
            raise InterpError("`positive` picks classes of the column 'label', which a `label` function replaces.")

    def examples(self, model: Model | None, data: Any) -> tuple[list[Example], int]:
        """The labelled examples, and how many the `label` function left out."""
        data = Data.of(data)
        rows = list(data.rows(COLUMNS))
        if self.label is None:  # bad labels are found before anything is tokenised
            labels = column_labels(rows, self.positive)
            unlabelled = self.unlabelled(model, data, rows, generate=False)
            return [replace(example, label=labels[example.index]) for example in unlabelled], 0
        function = find_function(self.label, "label")
        unlabelled = self.unlabelled(model, data, rows, generate=True, rehearse=function)
        verdicts = [verdict(function, "label", example) for example in unlabelled]
        kept = [replace(e, label=label) for e, label in zip(unlabelled, verdicts, strict=True) if label is not None]
        if len({example.label for example in kept}) < 2:
            counts = ", ".join(f"{label} {count:,} times" for label, count in Counter(verdicts).items())
            remedy = "To try other labels without generating again, keep the rows from `probes.replies`."
            if cut := sum(not example.reply.finished for example in unlabelled):
                remedy = f"{cut:,} of the replies were cut off: raise `max_new_tokens`. {remedy}"
            if data.store is not None and not any(has_reply(example.spans) for example in unlabelled):
                remedy = "This store shows no replies. Capture the rows of `probes.replies(model, data)`."
            raise InterpError(f"`label` returned {counts}, so there is one class only, and a probe needs two. {remedy}")
        depends_on([(example.ids, example.label) for example in kept])  # a judge may not say the same twice
        return kept, len(unlabelled) - len(kept)

    def unlabelled(
        self, model: Model | None, data: Data, rows: Sequence[Row], generate: bool, rehearse: Any = None
    ) -> list[Example]:
        """With `generate`, rows that hold no reply get the model's. The first is shown to `rehearse` before the rest
        are generated, so that a mistake in the user's function costs no long wait."""
        if data.store is not None:
            check_tokenizer(rows, data.store)
            return self._stored(model, data.store, rows)
        model = require_model(model, "to read texts that are not in a store")
        check_tokenizer(rows, model)
        reader = Transcriber(model, self.think_tags, self.answer_marker, self.answer_from)
        examples, waiting = [], []
        for index, row in enumerate(rows):
            columns = row.cells
            with located(row.where):
                prompt = model.tokenize([self.prompt(columns)])[0]
                ids, start = self._with_response(model, prompt, columns)
            if SPANS in columns:
                example = self._reread(reader, from_row(ids, columns, index, row.where))
            elif len(ids) > start:
                finished = bool(read_label(columns.get("finished", True), row.where))
                text = spoken(prompt.prompt.text)
                example = reader.example(ids, start, text, index, row.where, columns, finished)
            else:
                example = reader.given(prompt, index, row.where, columns)
            if generate and len(example.spans.prompt) == len(example.ids):
                waiting += [example] * self.samples
            else:
                examples.append(example)
        if rehearse is not None and len(waiting) > 32:
            (first,) = self._generated(model, reader, waiting[:1])
            verdict(rehearse, "label", first)
        examples += self._generated(model, reader, waiting) if waiting else []
        return sorted(examples, key=lambda example: example.index)

    def prompt(self, columns: Mapping[str, Any]) -> Prompt:
        content = columns["text"]
        if SPANS in columns:
            if self.template is not None:
                raise InterpError("it comes from `replies`, and is tokens already, so `template` cannot act.")
            try:
                content = unpacked(content)
            except ValueError:
                raise InterpError(f"beside {SPANS!r}, 'text' is a list of token ids, not {content!r:.40}.") from None
        elif self.template is not None:
            content = filled(self.template, columns)
        if isinstance(content, Prompt):
            return content
        if isinstance(content, int | float):
            content = str(content)
        return Prompt([{"role": "user", "content": content}] if self.chat and isinstance(content, str) else content)

    def _with_response(self, model: Model, prompt: Tokenized, columns: Mapping[str, Any]) -> tuple[list[int], int]:
        """The ids of the prompt and any response that the row has, and where that starts."""
        response = to_plain(columns.get("response"))
        if response is None or SPANS in columns or (self.template and "response" in named_in(self.template)):
            return prompt.ids, len(prompt)
        if isinstance(response, list) and response and isinstance(response[0], Mapping):
            if [message.get("role") for message in response] != ["assistant"]:
                raise InterpError("as messages, 'response' is one turn of the assistant. Put earlier ones in 'text'.")
            response = response[0].get("content", "")
        if response in ("", []):
            return prompt.ids, len(prompt)
        is_ids = isinstance(response, list)
        ids, start = (
            ([*prompt.ids, *response], len(prompt)) if is_ids else model.vocabulary.joined(prompt, str(response))
        )
        return model.tokenize([Prompt(ids)])[0].ids, start

    def _reread(self, reader: Transcriber, example: Example) -> Example:
        """A row of `replies` keeps its spans, unless the answer is now placed in another way."""
        if self.answer_marker is None and self.answer_from is None:
            return example
        reply, length = example.reply, len(example.spans.prompt)
        return reader.example(
            example.ids, length, reply.prompt, example.index, example.where, reply.row, reply.finished
        )

    def _generated(self, model: Model, reader: Transcriber, prompts: Sequence[Example]) -> list[Example]:
        with OneDNNMatmul(model.device):
            out = generate_in_steps(
                model,
                [example.tokenized() for example in prompts],
                max_new_tokens=self.max_new_tokens,
                temperature=self.temperature,
                seed=self.seed,
            )
        return [
            reader.example([*e.ids, *ids], len(e.ids), e.reply.prompt, e.index, e.where, e.reply.row, finished)
            for e, (ids, finished) in zip(prompts, out, strict=True)
        ]

    def _stored(self, model: Model | None, store: Store, rows: Sequence[Row]) -> list[Example]:
        if store.modality != "text":
            raise InterpError(f"Probes read text, and this store holds {store.modality}.")
        if self.template is not None or self.chat:
            raise InterpError("A store's texts have been through the model already: `template` and `chat` cannot act.")
        if model is None and (self.answer_marker is not None or self.answer_from is not None):
            require_model(model, "to spell a store's tokens for `answer_marker` or `answer_from`")
        reader = model and Transcriber(model, self.think_tags, self.answer_marker, self.answer_from)
        examples = []
        for index, row in enumerate(rows):
            ids, columns, where = list(store.token_ids(index)), row.cells, f"The store's row {index}"
            text = spoken(to_plain(columns["text"]))
            if SPANS in columns:
                example = from_row(ids, columns, index, where)
                examples.append(self._reread(reader, example) if reader else example)
            elif "response" in columns:
                raise InterpError(
                    "This store's rows have a 'response', which was not captured with their 'text'. Capture the rows "
                    "that `probes.replies(model, data)` makes of them, which join the two."
                )
            elif reader:
                examples.append(reader.example(ids, None, text, index, where, columns))
            else:
                spans = Spans(range(len(ids)), range(len(ids), len(ids)), range(len(ids), len(ids)))
                examples.append(Example(ids, spans, Reply(text, "", "", True, columns), where, index))
        return examples


def replies(
    model: Model, data: Any, *, columns: Mapping[str, str] | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """`replies(model, questions, chat=True, label=is_wrong)` generates once, for any number of fits.

    Each row keeps its columns, and its `text` becomes the ids of the prompt and the reply. The rows can be saved as
    JSON Lines, fitted from, or captured into a store. The settings are those of `Labelling`.
    """
    labelling, source = configure(Labelling, "replies", settings), Data(data, columns)
    if labelling.label is None:
        examples = labelling.unlabelled(model, source, list(source.rows(COLUMNS)), generate=True)
    else:
        examples, _ = labelling.examples(model, source)
    tokenizer = tokenizer_of(source.origin(model))
    return [as_row(e, tokenizer) | ({} if labelling.label is None else {"label": e.label}) for e in examples]
