"""The templates and word lists in `data/tasks`, and how to fill one in."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Formatter
from typing import Any

from interp.engine import Model

Spans = dict[str, tuple[int, int]]
_PACKAGE = Path(__file__).resolve().parents[2]


def read_data(name: str) -> Any:
    """A wheel holds `data/` inside the package; a checkout, and so an editable install, holds it alongside."""
    folder = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent / "data"
    return json.loads((folder / "tasks" / f"{name}.json").read_text(encoding="utf-8"))


def fill(template: str, words: Mapping[str, str]) -> tuple[str, Spans]:
    """The text, and the characters of each slot. `END` is the last word or mark, unless it is a slot."""
    text, spans = "", {}
    for literal, slot, _, _ in Formatter().parse(template):
        text += literal
        if slot is not None:
            spans[slot] = (len(text), len(text) + len(words[slot]))
            text += words[slot]
    *_, last = re.finditer(r"\w+|\S", text)
    return text, spans | {"END": spans.get("END", last.span())}


def token_count(model: Model, word: str) -> int:
    """How many tokens the word takes after a space, in the middle of a text."""
    return len(model.vocabulary.encode(f"the {word}")) - len(model.vocabulary.encode("the"))


def single_tokens(model: Model, words: Iterable[str]) -> list[str]:
    return [word for word in words if token_count(model, word) == 1]
