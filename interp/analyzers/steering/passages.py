"""Users' texts as token ids, and the stretches of them that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError
from interp.inputs import Row

_SPLITS = {"fit": ("fit", "train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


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
    try:
        content = Prompt(text).text
        if isinstance(content, str):
            return model.vocabulary.encode(content)
        if not isinstance(content, list) or not isinstance(content[0], int):
            raise InterpError(f"Give plain text or token ids here, not {text!r:.60}.")
        model.vocabulary.check_ids(content)
    except InterpError as error:
        raise InterpError(f"{where}: {error}") from None
    return content


def windows(
    ids: Sequence[int], prefix: int, continuation: int, stride: int, lead: Sequence[int]
) -> Iterator[tuple[int, Passage]]:
    """Each whole window of a text, with the index of its first token."""
    for first in range(0, len(ids) - prefix - continuation + 1, stride):
        middle = first + prefix
        yield first, Passage.of([*lead, *ids[first:middle]], ids[middle : middle + continuation])


def splits_of(rows: Sequence[Row]) -> list[str] | None:
    """Each row's `split`, or None if the data leave that to us."""
    found = [split_of(row) for row in rows]
    if any(found) and None in found:
        raise InterpError(f"{rows[found.index(None)].where} has no 'split', though other rows do. Give all or none.")
    return [split for split in found if split] or None


def split_of(row: Row) -> str | None:
    if not (given := label_of(row, "split", "")):
        return None
    for split, spellings in _SPLITS.items():
        if given.lower() in spellings:
            return split
    raise InterpError(f"{row.where}: 'split' is fit, validation or test, not {given!r:.40}.")


def label_of(row: Row, column: str, default: str) -> str:
    """A cell that names a group. A table may give the number 1 as 1, 1.0 or "1"."""
    value = row.values.get(column, default)
    return normalize("NFKC", str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def groups_of(rows: Sequence[Row]) -> list[str]:
    """Each row's `group`. Without that column, every row is one of its own."""
    missing = [row for row in rows if "group" not in row.values]
    if 0 < len(missing) < len(rows):
        raise InterpError(f"{missing[0].where} has no 'group', though other rows do. Give all or none.")
    return [label_of(row, "group", row.where) for row in rows]


def evenly(items: Sequence[Any], most: int) -> list[Any]:
    """At most `most` items, spread over the sequence."""
    return list(items) if len(items) <= most else [items[index * len(items) // most] for index in range(most)]


def listed(setting: Any) -> list[Any]:
    """A setting that is one value or several, without repeats."""
    return list(dict.fromkeys(setting)) if isinstance(setting, list | tuple) else [setting]
