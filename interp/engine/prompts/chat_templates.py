"""A tokenizer's chat template: renders messages, and finds where a message, a reply and its reasoning lie."""

import datetime
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from interp.engine.prompts.prompt import Message
from interp.engine.prompts.token_bytes import decode
from interp.errors import InterpError, first_line

DATE = "2025-01-01"
"""What a template that asks for today's date is told, so that a prompt is the same tokens on every day."""

_QUESTION, _REASONING, _ANSWER = "QuestionMark7", "ReasoningMark7", "AnswerMark7"
_THINK_TAGS = ("<think>", "</think>")
_UNWRITTEN_TAGS = (("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
"""Of Gemma 4, Magistral and Seed-OSS, for templates that name their tags but leave out a finished turn's reasoning."""
_CONTEXT = 12


@dataclass(frozen=True)
class ChatTemplate:
    """`model.vocabulary.chat_template`. What it says of a template is found by rendering marked messages."""

    tokenizer: Any

    @property
    def exists(self) -> bool:
        return bool(self._source) or self._is_program

    @property
    def date(self) -> str | None:
        """The date that it writes into prompts, if it writes one."""
        return DATE if "strftime_now" in self._source else None

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> tuple[str, list[int] | None]:
        """The text, and its ids too if they cannot be had from the text, as with mistral-common."""
        if not self.exists:
            raise InterpError("Chat messages need a tokenizer with a chat template; give this model plain text.")
        apply, arguments = self.tokenizer.apply_chat_template, dict(arguments)
        date = _read_date(arguments.pop("today", DATE)) if self.date else None
        for name in arguments:  # Jinja ignores a variable that the template never reads
            if name not in inspect.signature(apply).parameters and name not in self._source:
                raise InterpError(f"This model's chat template does not use {name!r}, so it would have no effect.")
        # A final assistant message is a prefix to continue; anything else is a turn to answer.
        continuing = arguments.get("continue_final_message", messages[-1]["role"] == "assistant")
        continuing = continuing and not arguments.get("add_generation_prompt")
        arguments = {"add_generation_prompt": not continuing, "continue_final_message": continuing, **arguments}
        try:
            if self._is_program:
                ids = list(apply(messages, **arguments | {"tokenize": True, "return_dict": False}))
                return decode(self.tokenizer, ids), ids
            if date is not None:
                source = self.tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
                arguments["chat_template"] = _on_date(source, date)
            return apply(messages, **arguments | {"tokenize": False}), None
        except Exception as error:  # a template is a program, and can fail in any way
            raise InterpError(f"The chat template refused these messages: {first_line(error)}") from error

    def message_start(self, messages: Sequence[Message], arguments: Mapping[str, Any], text: str, index: int) -> int:
        """Where `messages[index]` begins in their `text`, counting any white space that the template trimmed off it."""
        content, marked = str(messages[index].get("content", "")), list(messages)
        marked[index] = {**marked[index], "content": _QUESTION}
        before, found, _ = self.render(marked, arguments)[0].rpartition(_QUESTION)
        for written in (content, content.strip()):
            if found and text.startswith(before + written):
                return len(before) - content.index(written)
        if text.count(content) == 1:  # the template treats this message otherwise than the marked one
            return text.index(content)
        raise InterpError("The chat template rewrites this message, so its characters cannot be found in the prompt.")

    @cached_property
    def think_tags(self) -> tuple[str, str]:
        """What a reply writes before its reasoning, and between that and its answer."""
        before, found, rest = self._reply(reasoning_content=_REASONING, thinking=_REASONING).partition(_REASONING)
        tags = before.strip(), rest.partition(_ANSWER)[0].strip()
        if found and _ANSWER in rest and all(tags):
            return tags
        fields = (getattr(self.tokenizer, "response_template", None) or {}).get("fields", {})
        for field in (fields.get(name, {}) for name in ("reasoning_content", "thinking", "reasoning")):
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return field["open"].strip(), field["close"].strip()
        special = " ".join([self._source, *getattr(self.tokenizer, "all_special_tokens", ())])
        return next((pair for pair in _UNWRITTEN_TAGS if pair[1] in special), _THINK_TAGS)

    @cached_property
    def answer_opening(self) -> str:
        """What a reply without reasoning writes before its answer, such as gpt-oss's final channel."""
        before, found, _ = self._reply().partition(_ANSWER)
        return before.strip() if found else ""

    @cached_property
    def reply_header(self) -> str:
        """What begins the assistant's turn, with any think tag that the template opens."""
        opened = self._asked(True)
        shared = commonprefix([opened, self._asked(False)])  # noqa: RUF071  (these are texts, not paths)
        return opened[len(shared) :] or opened.rpartition(_QUESTION)[2]

    @cached_property
    def user_turn(self) -> tuple[str, str]:
        """The last of what is written before a user's message, and the first of what is written after it."""
        before, _, after = self._asked(False).rpartition(_QUESTION)
        return before[-_CONTEXT:], after[:_CONTEXT].rstrip()

    @property
    def _source(self) -> str:
        return str(getattr(self.tokenizer, "chat_template", None) or "")

    @property
    def _is_program(self) -> bool:
        """Whether the tokenizer builds chats in code of its own, without Jinja."""
        apply = getattr(type(self.tokenizer), "apply_chat_template", None)
        return not self._source and apply is not None and "chat_template" not in inspect.signature(apply).parameters

    def _asked(self, to_answer: bool, *replies: Message, **arguments: Any) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        try:
            return self.render(messages, {"add_generation_prompt": to_answer, **arguments})[0]
        except InterpError:
            return ""

    def _reply(self, **fields: str) -> str:
        """A finished reply as it is written after the header of its turn."""
        reply = {"role": "assistant", "content": _ANSWER, **fields}
        whole, opened = self._asked(False, reply, continue_final_message=False), self._asked(True)
        after, asked = whole.rpartition(_QUESTION)[2], opened.rpartition(_QUESTION)[2]
        shared = commonprefix([after, asked])  # noqa: RUF071
        unprompted = after[len(shared) :]
        if shared == asked and not unprompted.lstrip().startswith(_REASONING):
            return unprompted
        # The header itself opens a think tag, which belongs to the reply.
        tag = re.search(r"[<\[][^<\[]*$", shared)
        return after[tag.start() :] if tag and _REASONING in after else unprompted if shared == asked else ""


def _read_date(given: Any) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(given))
    except ValueError:
        raise InterpError(f"`today` is a date such as {DATE!r}, not {given!r}.") from None


def _on_date(source: str, date: datetime.date) -> str:
    """The template, with a `strftime_now` of its own. transformers does not pass functions into one."""
    filters = ""
    for unpadded, letter in sorted(set(re.findall(r"%(-?)([aAbBdHIjmMpSwyYzZ])", source))):
        value = date.strftime(f"%{letter}")
        filters += f"|replace('%{unpadded}{letter}', '{int(value) if unpadded and value.isdigit() else value}')"
    filters += f"|replace('%F', '{date}')|replace('%e', '{date.day:2}')|replace('%T', '00:00:00')"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source
