"""Which of a sequence's own tokens are its prompt, its reasoning and its answer. Nothing is tokenised again."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from interp.engine import Model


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
    """`SpanFinder(model).find(ids, prompt_length)` reads the chat template's turns and the think tags.

    The tags are the template's own, unless others are given.
    """

    def __init__(self, model: Model, think_tags: Sequence[str] | None = None) -> None:
        self._model, self.template = model, model.vocabulary.chat_template
        self._opening, self._closing = think_tags or self.template.think_tags
        self._header = self.template.reply_header.partition(self._opening)[0]
        self._pieces: dict[int, str] = {}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text."""
        new = list(set(ids) - self._pieces.keys())
        self._pieces.update(zip(new, self._model.vocabulary.tokens(new, alone=True), strict=True))
        return [self._pieces[token] for token in ids]

    def find(self, ids: Sequence[int], prompt_length: int | None = None) -> Spans:
        """Without a `prompt_length`, the reply is the last assistant turn, or else starts at an opening tag."""
        pieces = self.pieces(ids)
        text, starts = "".join(pieces), [0, *accumulate(map(len, pieces))]
        shown = text if prompt_length is None else text[: starts[prompt_length]]
        turn = self._last_turn(shown)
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

        def after(character: int) -> int:
            return bisect_left(starts, starts[first] + character, first, end)

        if closed or not (opened or opening >= 0 or closing >= 0):
            channel = self.template.answer_opening
            return Spans(range(first), range(first, first), range(after(len(channel) * reply.startswith(channel)), end))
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

    def _last_turn(self, text: str) -> int | None:
        """Where the assistant's last turn starts, after its header. gpt-oss writes that again before its answer."""
        if not self._header or self._header not in text:
            return None
        last = text.rindex(self._header)
        earlier = text.rfind(self._header, 0, last) + len(self._header)
        answers = self._header in self._closing and text.startswith(
            self._closing, last - self._closing.index(self._header)
        )
        return earlier if answers and text.startswith(self._opening, earlier) else last + len(self._header)

    @cached_property
    def _stop_ids(self) -> set[int | None]:
        return {*self._model.stop_ids, getattr(self._model.tokenizer, "eos_token_id", None)}
