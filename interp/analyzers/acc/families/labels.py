"""The label that each prompt's cluster is compared with."""

import os
from collections.abc import Sequence
from typing import Any

from interp.engine import Tokenized
from interp.errors import InterpError, suggest
from interp.inputs import PROMPT_COLUMNS, read_records
from interp.inputs.tasks.languages import template_of

_KINDS = ("order", "language", "template")


def labels_of(prompts: Sequence[Tokenized], given: Any) -> list[str]:
    if isinstance(given, str) and given in _KINDS:
        return _orders(prompts) if given == "order" else [_recognised(prompt, given) for prompt in prompts]
    if isinstance(given, str | os.PathLike):
        if not os.path.exists(os.path.expanduser(given)):
            raise InterpError(
                f"circuit-families.labels is {', '.join(map(repr, _KINDS))}, a list, or a file with the columns text "
                f"and label. There is no file {os.fspath(given)!r}.{suggest(os.fspath(given), _KINDS)}"
            )
        return _from_file(prompts, given)
    if len(given) != len(prompts):
        raise InterpError(f"circuit-families.labels has {len(given)} labels, for {len(prompts)} prompts.")
    return [str(label) for label in given]


def _orders(prompts: Sequence[Tokenized]) -> list[str]:
    """The order of the spans, which for IOI has a name."""
    if all({"IO", "S1"} <= prompt.spans.keys() for prompt in prompts):
        return ["ABBA" if prompt.spans["IO"] < prompt.spans["S1"] else "BABA" for prompt in prompts]
    return [" ".join(sorted(prompt.spans, key=prompt.spans.__getitem__)) or "all" for prompt in prompts]


def _recognised(prompt: Tokenized, kind: str) -> str:
    if (found := template_of(prompt.text or "")) is None:
        raise InterpError(
            f"labels={kind!r} knows only the built-in IOI templates, and {prompt} is none of them. Give a list of "
            "labels, or a file with the columns text and label."
        )
    return found.language if kind == "language" else f"{found.language} {found.number}"


def _from_file(prompts: Sequence[Tokenized], path: Any) -> list[str]:
    """By text, so that the file need not be in the prompts' order."""
    labels: dict[str, str] = {}
    for row in read_records(path, {"text": PROMPT_COLUMNS["text"], "label": ("class", "group")}):
        if row.values.get("label") in (None, ""):
            raise InterpError(f"{row.where} has no label. The file needs the columns text and label.")
        label = str(row.values["label"]).strip()
        if labels.setdefault(str(row.values["text"]), label) != label:
            raise InterpError(f"{row.where}: this text has another label, {labels[str(row.values['text'])]!r}, above.")
    if unlabelled := [prompt for prompt in prompts if str(prompt.prompt.text) not in labels]:
        raise InterpError(f"{os.fspath(path)} has no label for the prompt {unlabelled[0]}.")
    return [labels[str(prompt.prompt.text)] for prompt in prompts]
