"""Tokenises prompts: BOS, chat templates, spans, continuations and the context limit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from interp.engine.prompts.chat_templates import ChatTemplate
from interp.engine.prompts.prompt import Prompt, as_prompts, checked_chat, is_opaque
from interp.engine.prompts.token_bytes import align_pieces, decode, token_bytes
from interp.errors import InterpError
from interp.token_labels import label_pieces

_TAIL = 200


@dataclass(frozen=True)
class Tokenized:
    """A prompt with its token ids and the token positions of its spans."""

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

    @property
    def logit_bytes(self) -> int:
        """The memory that one position's logits take while they are scored: four copies in float32."""
        return 16 * (self.size or 1)

    @property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and those that go after it."""
        if self.tokenizer is None:
            return [], []
        framed, bare = self._encode_prompt("a", templated=False), self.encode("a")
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
        before, whole = (decode(self.tokenizer, part) for part in (lead, [*lead, *ids]))
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def tokens(self, ids: Iterable[int], *, alone: bool = False) -> list[str]:
        """Each token's own text. One that holds part of a character shows that character and its bytes: `東⟨e6 9d⟩`.

        The ids are consecutive tokens, unless each stands `alone`, as in a ranking. Then only the bytes are known.
        """
        pieces = self._pieces(ids)
        return [label_pieces([piece])[0] for piece in pieces] if alone else label_pieces(pieces)

    def ends_in_special(self, prompt: Tokenized) -> bool:
        """Whether the prompt's last token is a special one, such as ends a chat's header."""
        return prompt.ids[-1] in self._special_ids

    def following(self, prompt: Tokenized, text: str) -> list[int] | None:
        """The ids of `text` where it follows the prompt; None if one token would hold parts of both."""
        tail = self._tail(prompt)
        if (ids := self._after(tail, text)) is not None:
            return ids
        apart = self.encode_apart(text)  # the prompt's own last token may change, as "\\n\\n" does before a word
        return apart if apart and self.encode(tail + text)[-len(apart) :] == apart else None

    def encode_apart(self, text: str) -> list[int]:
        """The ids of `text` where it joins nothing before it. SentencePiece puts a space before a text on its own."""
        return self._after("\n", text) or self.encode(text)

    def joined(self, prompt: Tokenized, text: str) -> tuple[list[int], int]:
        """The ids of the prompt and `text` written together, and the index of the first that holds any of `text`."""
        before, body, after = ([], prompt.ids, []) if prompt.text is None else self.unframed(prompt.ids)
        tail = self._tail(prompt)
        old, new = self.encode(tail), self.encode(tail + text)
        kept = len(commonprefix([old, new]))  # noqa: RUF071  (these are ids, not paths)
        if kept < len(old) and body[kept - len(old) :] != old[kept:]:  # ids that no text gives stay as they are
            return [*before, *body, *self.encode_apart(text), *after], len(before) + len(body)
        ids = [*before, *body[: len(body) - (len(old) - kept)], *new[kept:]]
        return [*ids, *after], len(ids) - len(self.following(prompt, text) or new[kept:])

    def offsets(self, prompt: Tokenized, message: int = -1) -> list[tuple[int, int]]:
        """Each token's range of characters, from the start of the prompt's text, or of one message of a chat."""
        text, content, base = prompt.text or "", prompt.prompt.text, 0
        if _is_chat(prompt.prompt):
            base = self.chat_template.message_start(content, prompt.prompt.chat, text, message)  # type: ignore[arg-type]
        if getattr(self.tokenizer, "is_fast", False):
            encoding = self._run(text, add_special_tokens=False, return_offsets_mapping=True)
            ids, ranges = encoding["input_ids"], encoding["offset_mapping"]
            # The tokenizer's own special tokens lie around these, and a doubled BOS has been left out.
            end = len(prompt) - (0 if _is_chat(prompt.prompt) else len(self.unframed(prompt.ids)[2]))
            ranges = [(0, 0)] * (end - len(ids)) + ranges[max(len(ids) - end, 0) :] + [(0, 0)] * (len(prompt) - end)
        else:
            ranges = align_pieces(text, self._pieces(prompt.ids), [token in self._special_ids for token in prompt.ids])
        return [(start - base, stop - base) for start, stop in ranges]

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

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})  # in mistral-common, a method that raises
        marked = [] if callable(added) else [token_id for token_id, token in added.items() if token.special]
        return frozenset([*getattr(self.tokenizer, "all_special_ids", ()), *marked])

    def _tokenize(self, prompt: Prompt, chat: Mapping[str, Any]) -> Tokenized:
        content: Any = prompt.text
        if is_opaque(content):
            raise InterpError(f"This model reads a string, token ids or chat messages, not {content!r:.80}.")
        if isinstance(content, str):
            tokenized = Tokenized(prompt, self._encode_prompt(content, templated=False), content, {})
        elif _is_chat(prompt):
            text, ids = self.chat_template.render(content, chat)
            prompt = prompt if chat == prompt.chat else replace(prompt, chat=chat)
            tokenized = Tokenized(prompt, ids or self._encode_prompt(text, templated=True), text, {})
        else:
            tokenized = Tokenized(prompt, list(content), None, {})
        if not tokenized.ids:
            raise InterpError(f"The prompt {tokenized} is empty once tokenised.")
        self.check_ids(tokenized.ids)
        self.check_length(tokenized)
        return replace(tokenized, spans=self._place_spans(tokenized)) if prompt.spans else tokenized

    def _encode_prompt(self, text: str, templated: bool) -> list[int]:
        """A template writes its own special tokens."""
        encoding = self._run(text, add_special_tokens=not templated, return_special_tokens_mask=True)
        return self._with_bos(encoding["input_ids"], encoding["special_tokens_mask"])

    def _place_spans(self, tokenized: Tokenized) -> dict[str, list[int]]:
        prompt = tokenized.prompt
        content: Any = prompt.text
        if tokenized.text is None:
            _check_spans(prompt, len(content), "tokens")
            return {name: list(range(*span)) for name, span in prompt.spans.items()}
        own = content if isinstance(content, str) else str(content[-1].get("content", ""))
        _check_spans(prompt, len(own), "characters")
        offsets = self.offsets(tokenized)
        return {name: _covering(name, own, start, end, offsets) for name, (start, end) in prompt.spans.items()}

    def _pieces(self, ids: Iterable[int]) -> list[bytes]:
        if self.tokenizer is None:
            return [self.decode([token]).encode() for token in ids]
        anchor = self.encode("a")
        return [token_bytes(self.tokenizer, int(token), self.decode([token], after=anchor)) for token in ids]

    def _tail(self, prompt: Tokenized) -> str:
        """The end of a prompt's text, which is all that can change how what follows is tokenised."""
        tail = (self.decode(prompt.ids[-_TAIL:]) if prompt.text is None else prompt.text)[-_TAIL:]
        # Some tokenizers never read a special token out of text. Nothing joins one.
        unreadable = self.ends_in_special(prompt) and self.encode(tail)[-1:] != prompt.ids[-1:]
        return "\n" if unreadable and not self.frame[1] else tail

    def _after(self, before: str, text: str) -> list[int] | None:
        old, new = self.encode(before), self.encode(before + text)
        return new[len(old) :] if new[: len(old)] == old else None

    def _with_bos(self, ids: list[int], added: list[int]) -> list[int]:
        """A BOS that the user typed stays, and no second one joins it."""
        bos_id = self.tokenizer.bos_token_id
        tokenizer_adds = ids[:1] == [bos_id] and bool(added[0])
        rest = ids[1:] if tokenizer_adds else ids
        while self.bos and rest[:1] == [bos_id]:
            rest = rest[1:]
        wanted = tokenizer_adds if self.bos is None else self.bos
        return [bos_id, *rest] if wanted and rest[:1] != [bos_id] else rest

    def _run(self, text: str, **options: Any) -> Any:
        if self.tokenizer is None:
            raise InterpError("This model has no tokenizer. Pass token ids, or `interp.load(..., tokenizer=...)`.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InterpError(f"{text!r:.80} is not valid Unicode; was it read in the wrong encoding?") from None
        return self.tokenizer(text, verbose=False, **options)


def token_windows(
    ids: Sequence[int], size: int, stride: int | None = None, whole: bool = False
) -> Iterator[tuple[int, list[int]]]:
    """Each window of `size` tokens, with the index of its first. With `whole`, a shorter last one is left out."""
    for start in range(0, len(ids) - (size - 1) * whole, stride or size):
        yield start, list(ids[start : start + size])


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt.text, list) and isinstance(prompt.text[0], Mapping)


def _check_spans(prompt: Prompt, length: int, unit: str) -> None:
    for name, (_, end) in prompt.spans.items():
        if end > length:
            raise InterpError(f"The span {name!r} ends at {end}, but its prompt has {length} {unit}.")


def _covering(name: str, text: str, start: int, end: int, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """The tokens that make up `text[start:end]`. They may overhang it by spaces and punctuation only."""
    inside = [i for i, (left, right) in enumerate(offsets) if max(left, start) < min(right, end)]
    if not inside:
        raise InterpError(f"The span {name!r} ({text[start:end]!r}) covers no token.")
    left, right = max(offsets[inside[0]][0], 0), offsets[inside[-1]][1]
    if any(character.isalnum() for character in text[left:start] + text[end:right]):
        raise InterpError(
            f"The span {name!r} ({text[start:end]!r}) cuts through a token: its tokens spell "
            f"{text[left:right]!r}. Widen it, remembering that `end` is exclusive."
        )
    return inside
