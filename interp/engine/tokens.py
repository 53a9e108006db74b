"""Prompts into token ids: BOS, chat templates, spans and the context limit."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from interp.engine.prompts import Prompt, as_prompts, checked_chat, is_opaque
from interp.errors import InterpError, first_line


@dataclass(frozen=True)
class Tokenized:
    """A prompt as one model reads it."""

    prompt: Prompt
    ids: list[int]
    text: str | None
    """What was tokenised (for a chat, the rendered template); `None` when ids were given."""
    spans: Mapping[str, list[int]]
    """The positions of each named span."""
    forced: int = 0
    """How many of the last ids are a continuation, which edits treat as generated tokens."""

    def __len__(self) -> int:
        return len(self.ids)

    def continued(self, ids: Sequence[int]) -> "Tokenized":
        """This prompt followed by `ids` (teacher forcing). The span `predicting` holds the positions that
        predict them and the token after them."""
        predicting = list(range(len(self) - self.forced - 1, len(self) + len(ids)))
        spans = {**self.spans, "predicting": predicting}
        return replace(self, ids=[*self.ids, *ids], spans=spans, forced=self.forced + len(ids))

    def __str__(self) -> str:
        shown = str(self.ids) if self.text is None else self.text
        return repr(shown if len(shown) <= 60 else f"{shown[:28]}...{shown[-29:]}")


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer (possibly none) with the model's limits and the user's choice about BOS."""

    tokenizer: Any
    bos: bool | None
    size: int | None
    context: int | None

    def __post_init__(self) -> None:
        if self.bos and self.tokenizer is not None and self.tokenizer.bos_token_id is None:
            raise InterpError("bos=True was asked for, but this tokenizer has no BOS token.")

    @property
    def pad_id(self) -> int | None:
        """The token that people pad with: EOS where the tokenizer has none of its own."""
        own = getattr(self.tokenizer, "pad_token_id", None)
        return getattr(self.tokenizer, "eos_token_id", None) if own is None else own

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and those that go after it."""
        if self.tokenizer is None:
            return [], []
        framed, bare = self._from_text(Prompt("a"), "a", "a", templated=False).ids, self.encode("a")
        start = next(start for start in range(len(framed), -1, -1) if framed[start : start + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    @property
    def lead(self) -> list[int]:
        """The BOS token, if texts start with one."""
        bos = getattr(self.tokenizer, "bos_token_id", None)
        return [bos] if bos is not None and self.frame[0][:1] == [bos] else []

    def unframed(self, ids: list[int]) -> tuple[list[int], list[int], list[int]]:
        """A text's ids in three: the part of `frame` that they start with, the text's own, and the part at the end."""
        before, after = self.frame
        before = before if ids[: len(before)] == before else []
        after = after if ids[len(ids) - len(after) :] == after else []
        return before, ids[len(before) : len(ids) - len(after)], after

    def tokenize(self, inputs: Any, chat: Mapping[str, Any] | None = None) -> list[Tokenized]:
        inputs = [inputs] if isinstance(inputs, Tokenized) else inputs
        if isinstance(inputs, list) and inputs and all(isinstance(item, Tokenized) for item in inputs):
            for prompt in inputs:
                self.check_length(prompt)
            return inputs
        prompts = as_prompts(inputs, self.pad_id)
        if chat and not any(map(_is_chat, prompts)):
            raise InterpError("`chat` holds arguments for the chat template, but no prompt is a list of messages.")
        return [self._tokenize(prompt, {**checked_chat(chat), **prompt.chat}) for prompt in prompts]

    def encode(self, text: str) -> list[int]:
        """The ids of this text alone, with no special token added."""
        return self._run(text, add_special_tokens=False)["input_ids"]

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what it comes `after`."""
        if self.tokenizer is None:
            return "".join(f"<{token}>" for token in ids)
        lead = list(after[-4:])
        before, whole = (
            self.tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (lead, [*lead, *ids])
        )
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def tokens(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text."""
        anchor = [] if self.tokenizer is None else self.encode("a")
        return [self.decode([token], after=anchor) for token in ids]

    def check_ids(self, ids: Sequence[int]) -> None:
        if self.size is not None and not (min(ids) >= 0 and max(ids) < self.size):
            wrong = next(token for token in ids if not 0 <= token < self.size)
            raise InterpError(
                f"Token id {wrong} is outside this model's vocabulary (0 to {self.size - 1}). "
                "Did the ids come from another model's tokenizer?"
            )

    def check_length(self, prompt: Tokenized, new_tokens: int = 0) -> None:
        if self.context is not None and len(prompt) + new_tokens > self.context:
            more = f", plus {new_tokens:,} to generate" if new_tokens else ""
            raise InterpError(
                f"The prompt {prompt} has {len(prompt):,} tokens{more}, but this model's context holds "
                f"{self.context:,}. Shorten it: interp never truncates."
            )

    def _tokenize(self, prompt: Prompt, chat: Mapping[str, Any]) -> Tokenized:
        content: Any = prompt.text
        if is_opaque(content):
            raise InterpError(f"This model reads a string, token ids or chat messages, not {content!r:.80}.")
        if isinstance(content, str):
            tokenized = self._from_text(prompt, content, content, templated=False)
        elif _is_chat(prompt):
            last = str(content[-1].get("content", ""))
            tokenized = self._from_text(prompt, self._render(content, chat), last, templated=True)
        else:
            _check_spans(prompt, len(content), "tokens")
            spans = {name: list(range(*span)) for name, span in prompt.spans.items()}
            tokenized = Tokenized(prompt, list(content), None, spans)
        if not tokenized.ids:
            raise InterpError(f"The prompt {tokenized} is empty once tokenised.")
        self.check_ids(tokenized.ids)
        self.check_length(tokenized)
        return tokenized

    def _from_text(self, prompt: Prompt, text: str, spanned: str, templated: bool) -> Tokenized:
        """`spanned` is the part of `text` that the prompt's spans count in."""
        encoding = self._run(
            text,
            add_special_tokens=not templated,  # a template writes its own
            return_special_tokens_mask=True,
            return_offsets_mapping=bool(prompt.spans),
        )
        ids = self._with_bos(encoding["input_ids"], encoding["special_tokens_mask"])
        if not prompt.spans:
            return Tokenized(prompt, ids, text, {})
        _check_spans(prompt, len(spanned), "characters")
        if (base := text.rfind(spanned)) < 0 or "offset_mapping" not in encoding:
            raise InterpError("Spans cannot be placed: the tokenizer or its chat template hides the offsets.")
        shift = len(ids) - len(encoding["input_ids"])
        spans = {
            name: [i + shift for i in _covering(name, text, base + start, base + end, encoding["offset_mapping"])]
            for name, (start, end) in prompt.spans.items()
        }
        return Tokenized(prompt, ids, text, spans)

    def _with_bos(self, ids: list[int], added: list[int]) -> list[int]:
        """A BOS that the user typed stays, and no second one joins it."""
        bos_id = self.tokenizer.bos_token_id
        tokenizer_adds = ids[:1] == [bos_id] and bool(added[0])
        rest = ids[1:] if tokenizer_adds else ids
        while self.bos and rest[:1] == [bos_id]:
            rest = rest[1:]
        wanted = tokenizer_adds if self.bos is None else self.bos
        return [bos_id, *rest] if wanted and rest[:1] != [bos_id] else rest

    def _render(self, messages: Sequence[Mapping[str, Any]], chat: Mapping[str, Any]) -> str:
        if not getattr(self.tokenizer, "chat_template", None):
            raise InterpError("Chat messages need a tokenizer with a chat template; give this model plain text.")
        render = self.tokenizer.apply_chat_template
        for name in chat:  # Jinja ignores a variable that the template never reads
            if name not in inspect.signature(render).parameters and name not in str(self.tokenizer.chat_template):
                raise InterpError(f"This model's chat template does not use {name!r}, so it would have no effect.")
        # A final assistant message is a prefix to continue; anything else is a turn to answer.
        continuing = chat.get("continue_final_message", messages[-1]["role"] == "assistant")
        continuing = continuing and not chat.get("add_generation_prompt")
        defaults = {"add_generation_prompt": not continuing, "continue_final_message": continuing}
        try:
            return render(messages, **{**defaults, **chat, "tokenize": False})
        except (TemplateError, ValueError, TypeError) as error:
            raise InterpError(f"The chat template refused these messages: {first_line(error)}") from error

    def _run(self, text: str, **options: Any) -> Any:
        if self.tokenizer is None:
            raise InterpError("This model has no tokenizer. Pass token ids, or `interp.load(..., tokenizer=...)`.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InterpError(f"{text!r:.80} is not valid Unicode; was it read in the wrong encoding?") from None
        return self.tokenizer(text, verbose=False, **options)


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt.text, list) and isinstance(prompt.text[0], Mapping)


def _check_spans(prompt: Prompt, length: int, unit: str) -> None:
    for name, (_, end) in prompt.spans.items():
        if end > length:
            raise InterpError(f"The span {name!r} ends at {end}, but its prompt has {length} {unit}.")


def _covering(name: str, text: str, start: int, end: int, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """The tokens that make up `text[start:end]`. They may overhang it by spaces and punctuation only."""
    inside = [i for i, (left, right) in enumerate(offsets) if left < end and right > start]
    if not inside:
        raise InterpError(f"The span {name!r} ({text[start:end]!r}) covers no token.")
    left, right = offsets[inside[0]][0], offsets[inside[-1]][1]
    if any(character.isalnum() for character in text[left:start] + text[end:right]):
        raise InterpError(
            f"The span {name!r} ({text[start:end]!r}) cuts through a token: its tokens spell "
            f"{text[left:right]!r}. Widen it, remembering that `end` is exclusive."
        )
    return inside
