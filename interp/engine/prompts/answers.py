"""Tokenises answers and contrasts, and refuses any that would score an unintended token."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.prompts.prompt import Answer
from interp.engine.prompts.tokenization import Tokenized, Vocabulary
from interp.errors import InterpError

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclass(frozen=True)
class Answers:
    """The alternatives of a prompt's answer and contrast, each as the tokens that are scored."""

    answer: list[list[int]]
    contrast: list[list[int]]

    @property
    def answer_ids(self) -> list[int]:
        """The first token of each alternative."""
        return [option[0] for option in self.answer]

    @property
    def contrast_ids(self) -> list[int]:
        return [option[0] for option in self.contrast]

    def readout(self, vocab_size: int) -> Float[Tensor, "vocab"]:
        """`logits @ readout` is the mean answer logit minus the mean contrast logit. A logit alone means
        nothing, as softmax ignores a shift, so without a contrast the whole vocabulary stands in for one."""
        weights = torch.zeros(vocab_size, dtype=torch.float64)
        weights[self.answer_ids] = 1 / len(self.answer_ids)
        against: Any = self.contrast_ids or slice(None)
        weights[against] -= 1 / len(weights[against])
        return weights

    @property
    def are_sequences(self) -> bool:
        return any(len(option) > 1 for option in (*self.answer, *self.contrast))


def resolve_answers(vocabulary: Vocabulary, tokenized: Tokenized, sequences: bool) -> Answers:
    """`sequences` says whether the caller can score more than one token."""
    prompt = tokenized.prompt

    def options(role: str, given: Answer | None) -> list[list[int]]:
        found: list[list[int]] = []
        for option in [] if given is None else [given] if isinstance(given, str | int) else given:
            ids = [int(option)] if isinstance(option, int) else _continuation(vocabulary, tokenized, role, option)
            vocabulary.check_ids(ids)
            if len(ids) > 1 and not (sequences and prompt.score == "sequence"):
                _check_first_token(role, option, vocabulary.tokens(ids), prompt.score, sequences)
                ids = ids[:1]
            if ids not in found:
                found.append(ids)
        return found

    try:
        answers = Answers(options("answer", prompt.answer), options("contrast", prompt.contrast))
    except InterpError as error:
        raise InterpError(f"{error} (Prompt: {tokenized})") from None
    for shared in (option for option in answers.answer if option in answers.contrast):
        raise InterpError(
            f"For the prompt {tokenized}, the answer and the contrast would both be scored as "
            f"{vocabulary.tokens(shared)}, so their difference says nothing. Choose ones that differ there, or "
            "move what they share into the prompt."
        )
    return answers


def _continuation(vocabulary: Vocabulary, prompt: Tokenized, role: str, answer: str) -> list[int]:
    """The tokens of `answer` in the joined text. A model seldom continues a prompt that stops inside a token."""
    text = vocabulary.decode(prompt.ids) if prompt.text is None else prompt.text
    ids, escape = vocabulary.following(prompt, answer), "If it is meant as typed, give verbatim=True (--verbatim)."
    escape += _if_an_id(role, answer)
    if prompt.prompt.verbatim:
        ids = ids or vocabulary.encode_apart(answer)
    elif text.endswith(" ") and (ids is None or answer.startswith(" ")):
        raise InterpError(
            f"The prompt ends in a space (...{text[-20:]!r}), but the {role}'s token includes the space before it. "
            f"Remove it from the prompt, and write the {role} as {' ' + answer.lstrip(' ')!r}. {escape}"
        )
    elif _lacks_space(text, answer) and not vocabulary.ends_in_special(prompt):
        raise InterpError(
            f"The {role} {answer!r} has no leading space, so it would be scored as the rest of a word "
            f"(...{text[-12:] + answer!r}), which is another token. Write {' ' + answer!r}; for a whole file, give "
            f"--add-spaces, or add_spaces=True to interp.prompts. {escape}"
        )
    elif ids is None and (text[-1:] + answer[0]).isdigit():  # "17" + "00": models have seen numbers split every way
        ids = vocabulary.encode_apart(answer)
    elif ids is None:
        joined, start = vocabulary.joined(prompt, answer)
        raise InterpError(
            f"Written together, the prompt's end and the {role} {answer!r} make the tokens "
            f"{vocabulary.tokens(joined)[start:]}, so the model would not give it after this prompt. End the prompt "
            f"before the first of these, and move the rest into the {role}. {escape}"
        )
    if not ids:
        raise InterpError(f"The {role} {answer!r} has no tokens in this model's vocabulary.")
    return ids


def _lacks_space(text: str, answer: str) -> bool:
    last, first = text[-1:], answer[0]
    if not last or not first.isalnum():
        return False
    if any(unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) for character in (last, first)):
        return False
    if first.isdigit() and text.removesuffix(".").removesuffix(",").removesuffix(":")[-1:].isdigit():
        return False  # a number goes on: "17" + "63", "3." + "14"
    return last.isalnum() or last in ".,:;!?)]"


def _check_first_token(role: str, answer: str | int, split: list[str], score: str | None, sequences: bool) -> None:
    if score == "first" and split[0].strip():
        return
    if score == "first":
        raise InterpError(
            f"The {role} {answer!r} splits into {split}, and its first token is only white space. "
            "Move that into the prompt."
        )
    whole = ', or score="sequence" to score them all' if sequences else " (this analysis explains one token)"
    raise InterpError(
        f"The {role} {answer!r} is {len(split)} tokens: {split}. Choose one that is a single token, or give "
        f'score="first" (--score first) to score only {split[0]!r}{whole}.{_if_an_id(role, str(answer))}'
    )


def _if_an_id(role: str, answer: str) -> str:
    is_number = answer.strip().isdecimal() and len(answer.strip()) > 2
    return f" If it is a token id, name its column '{role}_token_id'." if is_number else ""
