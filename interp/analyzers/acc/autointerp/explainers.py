"""Describing a signal and judging a description, by a function of text or by a local chat model."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from interp.analyzers.acc.autointerp.pairs import TokenPair
from interp.engine import Model, OneDNNMatmul, load
from interp.errors import InterpError
from interp.report import join_tokens

_MARKS = "In each text, one token is marked <<destination>> and one [[source]]. They may be the same token."
_LONGEST = 40
"""Tokens of a chat model's description."""


class Explainer(Protocol):
    """Writes a description of a signal, and judges examples against it."""

    def describe(self, examples: Sequence[TokenPair]) -> str | None:
        """None if it abstains."""

    def judge(self, description: str, examples: Sequence[TokenPair]) -> list[bool | None]:
        """Whether each fits; None for a reply that is neither yes nor no. Half of the examples are top ones."""


def marked(example: TokenPair) -> str:
    tokens = list(example.tokens)
    for position, (left, right) in ((example.src, ("[[", "]]")), (example.dest, ("<<", ">>"))):
        word = tokens[position].lstrip(" ") or tokens[position]
        tokens[position] = tokens[position].removesuffix(word) + left + word + right
    return join_tokens(tokens).replace("\n", "\\n").strip(" ")


def as_writer(given: Any, setting: str) -> Explainer:
    if isinstance(given, Model | nn.Module | str | os.PathLike):
        model = load(given)
        if not getattr(model.tokenizer, "chat_template", None):
            raise InterpError(f"signals.{setting} must be a chat model, and {model.name} has no chat template.")
        return _Chat(model)
    if not callable(given):
        raise InterpError(f"signals.{setting} is a chat model, or a function from text to text, not {given!r:.80}.")
    return _Function(given, setting)


class _Function:
    def __init__(self, function: Callable[[str], str], setting: str) -> None:
        self._function, self._setting = function, setting

    def describe(self, examples: Sequence[TokenPair]) -> str | None:
        return _description(self._ask(_request(examples)))

    def judge(self, description: str, examples: Sequence[TokenPair]) -> list[bool | None]:
        replies = (self._ask(_question(description, example)) for example in examples)
        words = ("".join(c if c.isalpha() else " " for c in reply.lower()).split() or [""] for reply in replies)
        return [{"yes": True, "no": False}.get(reply[0]) for reply in words]

    def _ask(self, text: str) -> str:
        if not isinstance(reply := self._function(text), str):
            raise InterpError(f"signals.{self._setting} must return text, not a {type(reply).__name__}.")
        return reply


class _Chat:
    def __init__(self, model: Model) -> None:
        self._model = model

    def describe(self, examples: Sequence[TokenPair]) -> str | None:
        with OneDNNMatmul(self._model.device):
            return _description(self._model.generate(_turn(_request(examples)), max_new_tokens=_LONGEST).text[0])

    def judge(self, description: str, examples: Sequence[TokenPair]) -> list[bool | None]:
        """A small model says yes, or no, to nearly everything. So the half with the best odds of yes are taken."""
        yes, no = (self._model.vocabulary.encode_apart(word)[0] for word in ("Yes", "No"))
        with OneDNNMatmul(self._model.device):
            logits = self._model.capture([_turn(_question(description, e)) for e in examples], "logits", at=-1)[
                "logits"
            ]
        ranks = (logits[:, no] - logits[:, yes]).cpu().argsort(stable=True).argsort()
        return (ranks < len(examples) // 2).tolist()


def _turn(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _request(examples: Sequence[TokenPair]) -> str:
    listed = "\n".join(f"{number}. {marked(example)}" for number, example in enumerate(examples, 1))
    return (
        f"{_MARKS}\n\n{listed}\n\nSay in one short sentence what the destination tokens have in common, what the "
        "source tokens have in common, and how the two are related. If there is no pattern, reply with the word None."
    )


def _question(description: str, example: TokenPair) -> str:
    return (
        f"{_MARKS}\n\nDescription: {description}\n\nText: {marked(example)}\n\n"
        "Do the marked tokens fit the description? Reply Yes or No."
    )


def _description(reply: str) -> str | None:
    text = " ".join(reply.split())
    return None if text.strip(".\"'*").lower() in ("", "none") else text
