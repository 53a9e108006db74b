"""For a chat without an answer: generates the reply, and chooses which of its tokens to explain."""

from os.path import commonprefix
from typing import Any

import torch

from interp.analyzers.graph.findings import ChatReply
from interp.engine import Model, Prompt, Tokenized, score_tokens
from interp.errors import InterpError
from interp.report import join_tokens


def without_message(model: Model, prompt: Tokenized) -> Tokenized | None:
    """The same chat with the user's last message left empty. None unless the prompt ends with one."""
    messages: Any = prompt.prompt.text
    if prompt.text is None or isinstance(messages, str) or messages[-1]["role"] != "user":
        return None
    return model.tokenize(Prompt([*messages[:-1], messages[-1] | {"content": ""}], chat=prompt.prompt.chat))[0]


def message_start(prompt: Tokenized, emptied: Tokenized | None) -> int:
    return 0 if emptied is None else len(commonprefix([prompt.ids, emptied.ids]))  # noqa: RUF071  (these are ids)


def generate_reply(
    model: Model, prompt: Tokenized, emptied: Tokenized, most: int, token: int | str | None
) -> ChatReply:
    """`token` is an index into the reply or a token's text; by default the one that depends most on the message."""
    most = max(min(most, (model.vocabulary.context or most + len(prompt)) - len(prompt)), 1)
    (ids,) = model.generate(prompt, max_new_tokens=most).token_ids
    ids = ids[:-1] if ids[1:] and ids[-1] in model.stop_ids else ids
    dependence = torch.sub(*(score_tokens(model, one, ids) for one in (prompt, emptied)))
    tokens = model.vocabulary.tokens(ids)
    return ChatReply(
        ids, tokens, dependence.tolist(), int(dependence.argmax()) if token is None else _find(tokens, token)
    )


def _find(tokens: list[str], token: int | str) -> int:
    if isinstance(token, int) and -len(tokens) <= token < len(tokens):
        return token % len(tokens)
    for index in range(len(tokens)) if isinstance(token, str) and token.strip() else ():
        if tokens[index].strip() and join_tokens(tokens[index:]).lstrip().startswith(str(token).strip()):
            return index
    raise InterpError(
        f"The reply has no token {token!r}. Give a number from 0 to {len(tokens) - 1}, or a word that starts one of "
        f"its tokens, or raise `max_new_tokens`. The reply: {join_tokens(tokens)!r}"
    )
