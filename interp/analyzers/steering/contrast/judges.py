"""Judges of generated text: a function, a probe, or a question put to a chat model."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.functions import call, find_function
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.engine import Model, Prompt, Tokenized, at_once, load, slices
from interp.errors import InterpError
from interp.stats import Floats

_ANSWERS = (("Yes", "yes", "YES"), ("No", "no", "NO"))
_LEAST_MASS = 0.05
"""Of a chat model's first token, on yes and no together."""


@dataclass(frozen=True)
class Question:
    """What a reply answers."""

    prompt: Tokenized
    group: int
    row: Mapping[str, Any]

    @property
    def text(self) -> str:
        """Of a chat, its last message."""
        content: Any = self.prompt.prompt.text
        if isinstance(content, str):
            return content
        return str(content[-1].get("content", "")) if isinstance(content[-1], Mapping) else ""


class JudgedReply(str):
    """What a `judge` is given: the reply's text, with the fields of the `Reply` that a probe's `label` is given."""

    prompt: str
    text: str
    answer: str
    finished: bool
    row: Mapping[str, Any]


Judge = Callable[[Sequence[Question], Sequence[list[int]]], Floats]
"""A score for each reply, or NaN where it is left out."""


def find_judge(model: Model, given: Any, judge_model: Any) -> Judge:
    if isinstance(given, str) and given.rstrip().endswith("?"):
        reader = model if judge_model is None else load(judge_model)
        if not reader.vocabulary.chat_template.exists:
            raise InterpError(f"{reader.name} has no chat template to be asked in. Name a chat model as `judge_model`.")
        return partial(_asked, model, reader, given)
    if judge_model is not None or isinstance(given, Model | torch.nn.Module):
        raise InterpError(
            "A chat model judges by a question: give judge='Is the reply cheerful?', and the model as `judge_model`."
        )
    if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isdir(os.path.expanduser(given))):
        given = Artifact.open(given)
    if callable(score := getattr(given, "score_replies", None)):
        return lambda questions, replies: np.array(score(model, [one.prompt for one in questions], replies))
    if not (callable(given) or (isinstance(given, str) and ":" in given)):
        raise InterpError(
            "`judge` is a function from a reply to a score, FILE.py:NAME, a probe or its folder, or a question that "
            f"ends in '?'; not {getattr(given, 'name', given)!r:.60}."
        )
    return partial(_called, model, find_function(given, "judge"))


def reply_text(model: Model, question: Question, ids: list[int]) -> JudgedReply:
    finished = bool(ids) and ids[-1] in model.stop_ids
    reply = JudgedReply(model.vocabulary.decode(ids[: len(ids) - finished], after=question.prompt.ids))
    reply.prompt, reply.text, reply.finished, reply.row = question.text, str(reply), finished, question.row
    reply.answer = reply.rpartition(model.vocabulary.chat_template.think_tags[1])[2]
    return reply


def _called(
    model: Model, function: Callable[..., Any], questions: Sequence[Question], replies: Sequence[list[int]]
) -> Floats:
    scores = []
    for question, ids in zip(questions, replies, strict=True):
        score = call(function, "judge", reply_text(model, question, ids), f"The reply to {question.prompt}")
        score = score.item() if getattr(score, "ndim", None) == 0 else score
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise InterpError(
                f"`judge` returned {score!r:.60}. Return a number, True or False, or None to leave it out."
            )
        scores.append(math.nan if score is None else float(score))
    return np.array(scores)


def _asked(
    model: Model, reader: Model, asked: str, questions: Sequence[Question], replies: Sequence[list[int]]
) -> Floats:
    """The probability of yes, against no, as the first token of the judge's answer."""
    thinks = "enable_thinking" in str(reader.tokenizer.chat_template)
    texts = (
        f"Question: {question.text}\n\nReply: {reply_text(model, question, ids).answer}\n\n{asked} Answer Yes or No."
        for question, ids in zip(questions, replies, strict=True)
    )
    chats = [
        Prompt([{"role": "user", "content": text}], chat={"enable_thinking": False} if thinks else {}) for text in texts
    ]
    yes, no = ({reader.vocabulary.encode_apart(word)[0] for word in words} for words in _ANSWERS)
    found = []
    with reader.unedited():
        for rows in slices(len(chats), at_once(reader.vocabulary.logit_bytes)):
            logprobs = log_probabilities(reader.capture(chats[rows], "logits", at=-1, to="cpu")["logits"])
            found.append(torch.stack([logprobs[:, sorted(own)].logsumexp(1) for own in (yes - no, no - yes)], dim=1))
    both = torch.cat(found).double()
    if not (mass := float(both.exp().sum(1).median())) >= _LEAST_MASS:
        raise InterpError(
            f"{reader.name} gives yes and no only {mass:.1%} as the first token of its answer, so it cannot judge. "
            "Name another `judge_model`, or give a function."
        )
    return both.softmax(1)[:, 0].numpy()
