"""Which of a sequence's own tokens are its prompt, its reasoning and its answer. Nothing is tokenised again."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix

from jinja2 import TemplateError

from interp.engine import Model

THINK_TAGS = ("<think>", "</think>")
_MESSAGE, _CONTEXT = "<message>", 12


@dataclass(frozen=True)
class Spans:
    """Token positions. The think tags, and the tokens that end the turn, are in none of the three."""

    prompt: range
    reasoning: range
    answer: range

    def to_dict(self) -> dict[str, list[int]]:
        return {name: [span.start, span.stop] for name, span in vars(self).items()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Sequence[int]]) -> "Spans":
        return cls(*(range(*map(int, saved[name])) for name in ("prompt", "reasoning", "answer")))

    def answering_from(self, position: int) -> "Spans":
        """The same, with the answer begun at this token. Whatever of the reply is before it is reasoning."""
        start = self.reasoning.start if self.reasoning else self.answer.start
        end = self.answer.stop if self.answer else self.reasoning.stop
        position = min(max(position, start), end)
        if self.reasoning and position >= self.reasoning.stop:
            return self
        return Spans(self.prompt, range(start, position), range(position, end))


class SpanFinder:
    """`SpanFinder(model).find(ids, prompt_length)` reads the chat template's turns and the think tags."""

    def __init__(self, model: Model, think_tags: Sequence[str] = THINK_TAGS) -> None:
        self._model, (self._opening, self._closing) = model, think_tags
        self._pieces: dict[int, str] = {}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text."""
        new = list(set(ids) - self._pieces.keys())
        self._pieces.update(zip(new, self._model.vocabulary.tokens(new), strict=True))
        return [self._pieces[token] for token in ids]

    def find(self, ids: Sequence[int], prompt_length: int | None = None) -> Spans:
        """Without a `prompt_length`, the reply is the last assistant turn, or else starts at an opening tag."""
        pieces = self.pieces(ids)
        text, starts = "".join(pieces), [0, *accumulate(map(len, pieces))]
        shown = text if prompt_length is None else text[: starts[prompt_length]]
        turn = shown.rfind(self._header) + len(self._header) if self._header and self._header in shown else None
        if prompt_length is None:
            begins = turn if turn is not None else text.rfind(self._opening) if self._opening in text else len(text)
            prompt_length = max(bisect_left(starts, begins), 1)
        first, end = prompt_length, len(ids)
        end = next((i for i in range(first, end) if ids[i] in self._stop_ids), end)

        # A tag in the user's turn is only talk of tags, so the state comes from the assistant's own turn.
        lead = text[turn or 0 : starts[first]]
        if turn is None:
            opened, closed = lead.rstrip().endswith(self._opening), False
        else:
            opened, closed = self._opening in lead, self._closing in lead
        reply = text[starts[first] : starts[end]]
        opening, closing = (-1, -1) if closed else (reply.find(self._opening), reply.find(self._closing))
        if opened or 0 <= closing < opening:
            opening = -1
        if closed or not (opened or opening >= 0 or closing >= 0):
            return Spans(range(first), range(first, first), range(first, end))

        def after(character: int) -> int:
            return bisect_left(starts, starts[first] + character, first, end)

        start = first if opening < 0 else after(opening + len(self._opening))
        if closing < 0:
            return Spans(range(first), range(start, end), range(end, end))
        stop = max(bisect_right(starts, starts[first] + closing) - 1, start)
        if not "".join(pieces[start:stop]).strip():  # how a template says that thinking is off
            stop = start
        return Spans(range(first), range(start, stop), range(after(closing + len(self._closing)), end))

    def token_at(self, ids: Sequence[int], start: int, character: int) -> int:
        """The token that holds this character of the text of `ids[start:]`."""
        decode = self._model.vocabulary.decode  # one token may be part of a character, so the pieces will not do
        ends = range(start + 1, len(ids) + 1)
        return start + bisect_right(ends, character, key=lambda end: len(decode(ids[start:end], after=ids[:start])))

    @cached_property
    def user_turn(self) -> tuple[str, str]:
        """The last of what the template writes before a user's message, and the first of what it writes after."""
        before, _, after = self._rendered(False).rpartition(_MESSAGE)
        return before[-_CONTEXT:], after[:_CONTEXT].rstrip()

    @cached_property
    def _header(self) -> str:
        """What the template writes to begin the assistant's turn, less any think tag that it opens."""
        opened = self._rendered(True)
        shared = commonprefix([opened, self._rendered(False)])  # noqa: RUF071  (these are texts, not paths)
        header = opened[len(shared) :] or opened.rpartition(_MESSAGE)[2]
        return header.partition(self._opening)[0]

    def _rendered(self, to_answer: bool) -> str:
        tokenizer, turn = self._model.tokenizer, [{"role": "user", "content": _MESSAGE}]
        if not getattr(tokenizer, "chat_template", None):
            return ""
        try:
            return tokenizer.apply_chat_template(turn, add_generation_prompt=to_answer, tokenize=False)
        except (TemplateError, ValueError, TypeError):
            return ""

    @cached_property
    def _stop_ids(self) -> set[int | None]:
        return {*self._model.stop_ids, getattr(self._model.tokenizer, "eos_token_id", None)}
