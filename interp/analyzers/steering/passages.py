"""Users' texts as token ids, and the stretches of them that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from interp.engine import Model, Prompt, Tokenized, token_windows
from interp.errors import InterpError, located


@dataclass(frozen=True)
class Passage:
    """A prompt, `ids[:start]`, and the tokens after it that are scored."""

    ids: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, prompt: Sequence[int], continuation: Sequence[int]) -> "Passage":
        return cls((*prompt, *continuation), len(prompt))

    @property
    def targets(self) -> tuple[int, ...]:
        return self.ids[self.start :]

    def fed(self) -> Tokenized:
        """All but the last token, which predicts nothing that is scored."""
        return as_fed(self.ids[: self.start]).continued(self.ids[self.start : -1])


def as_fed(ids: Sequence[int]) -> Tokenized:
    return Tokenized(Prompt(list(ids)), list(ids), None, {})


def require_language_model(model: Model) -> Model:
    if model.modality != "text" or not model.causal or "logits" not in model.sites:
        raise InterpError(f"This scores next tokens, and {model.name} is not a causal language model.")
    return model


def text_ids(model: Model, text: Any, where: str) -> list[int]:
    """A text of any length, with no special token added."""
    with located(where):
        content = Prompt(text).text
        if isinstance(content, str):
            return model.vocabulary.encode(content)
        if not isinstance(content, list) or not isinstance(content[0], int):
            raise InterpError(f"Give plain text or token ids here, not {text!r:.60}.")
        model.vocabulary.check_ids(content)
    return content


def windows(
    ids: Sequence[int], prefix: int, continuation: int, stride: int, lead: Sequence[int]
) -> Iterator[tuple[int, Passage]]:
    """Each whole window of a text as a passage, with the index of its first token."""
    for first, window in token_windows(ids, prefix + continuation, stride, whole=True):
        yield first, Passage((*lead, *window), len(lead) + prefix)


def refuse_joined_words(text: str, continuation: str, name: str) -> None:
    """A continuation follows its text as it is written, so two words with no space between them are a mistake."""
    if text and (seam := text[-1] + continuation[0]).isalnum() and seam.isascii():
        raise InterpError(
            f"{name} follows the text as it is written, which would give {text[-12:] + continuation[:12]!r}. "
            "Start it with a space."
        )


def evenly(items: Sequence[Any], most: int) -> list[Any]:
    """At most `most` items, spread over the sequence."""
    return list(items) if len(items) <= most else [items[index * len(items) // most] for index in range(most)]
