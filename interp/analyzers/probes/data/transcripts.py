"""Token ids as a prompt and a reply, with the answer placed by tags, a marker or the user's function."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from interp.analyzers.base.functions import Function, call, find_function
from interp.analyzers.probes.data.examples import Example, Reply
from interp.analyzers.probes.data.spans import SpanFinder, Spans
from interp.engine import Model, Tokenized
from interp.errors import InterpError


class Transcriber:
    """Makes `Example`s from token ids, by finding their prompt, reasoning and answer."""

    def __init__(
        self, model: Model, think_tags: Sequence[str] | None, answer_marker: str | None, answer_from: Function | None
    ) -> None:
        self._model, self.finder = model, SpanFinder(model, think_tags)
        self._marker = answer_pattern(answer_marker, answer_from)
        self._function = None if answer_from is None else find_function(answer_from, "answer_from")

    def given(self, prompt: Tokenized, index: int, where: str = "", row: Mapping[str, Any] | None = None) -> Example:
        """A text or a chat that may hold a reply already."""
        return self.example(prompt.ids, None, spoken(prompt.prompt.text), index, where, row)

    def example(
        self,
        ids: list[int],
        prompt_length: int | None,
        prompt: str,
        index: int,
        where: str = "",
        row: Mapping[str, Any] | None = None,
        finished: bool = True,
    ) -> Example:
        spans, where = self.finder.find(ids, prompt_length), where or f"prompt {index}"
        first = len(spans.prompt)

        def text(span: range) -> str:
            return self._model.vocabulary.decode(ids[span.start : span.stop], after=ids[: span.start]) if span else ""

        if not prompt or (prompt_length is None and first < len(ids) and prompt.endswith(text(range(first, len(ids))))):
            prompt = self._last_turn(ids[:first])  # it was given as ids, or in one string with its reply
        said = range(first, max(spans.answer.stop, first))
        reply = Reply(prompt, text(said), text(spans.answer), finished, row or {})
        if said and (character := self._answer_start(reply, where)) is not None:
            spans = spans.answering_from(self.finder.token_at(ids[: said.stop], first, character))
            reply = replace(reply, answer=text(spans.answer))
        return Example(ids, spans, reply, where, index)

    def _last_turn(self, ids: Sequence[int]) -> str:
        """A prompt known only by its ids, as text: for a chat, the last thing that the user said."""
        text = self._model.vocabulary.decode(ids)
        before, after = self.finder.template.user_turn
        return text.rpartition(before)[2].partition(after)[0] if before and after and before in text else text

    def _answer_start(self, reply: Reply, where: str) -> int | None:
        """A character of the reply; its end if no answer is stated, and None to go by the tags."""
        if self._marker is not None:
            found = self._marker.search(reply.text)
            return len(reply.text) if found is None else found.start()
        if self._function is None:
            return None
        start = call(self._function, "answer_from", reply, where)
        if start is None:
            return len(reply.text)
        if isinstance(start, bool) or not isinstance(start, Integral) or not 0 <= int(start) <= len(reply.text):
            raise InterpError(
                f"{where}: `answer_from` returned {start!r:.60}. Return an index into `reply.text`, from 0 to "
                f"{len(reply.text)}, or None if no answer is stated."
            )
        return int(start)


def answer_pattern(marker: str | None, function: Function | None) -> re.Pattern[str] | None:
    if marker is not None and function is not None:
        raise InterpError("`answer_marker` and `answer_from` both say where the answer starts. Give one.")
    try:
        return None if marker is None else re.compile(marker)
    except re.error as error:
        raise InterpError(f"`answer_marker` is a regular expression, and {marker!r} is not: {error}.") from None


def spoken(content: Any) -> str:
    """A string itself, a chat's last user message, and nothing of token ids."""
    if isinstance(content, str):
        return content
    turns = [turn for turn in content if isinstance(turn, Mapping) and turn.get("role") == "user"]
    return str(turns[-1].get("content", "")) if turns else ""


def has_reply(spans: Spans) -> bool:
    return bool(spans.reasoning or spans.answer)
