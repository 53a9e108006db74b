"""A file or table of prompts."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from interp.engine import Prompt
from interp.errors import InterpError
from interp.inputs.fact_files import holds_facts, read_facts
from interp.inputs.records import read_rows
from interp.inputs.rows import Row

_COLUMNS = {
    "text": ("prompt", "clean", "messages"),
    "answer": ("answers", "correct", "target"),
    "contrast": ("contrasts", "incorrect"),
    "corrupt": ("corrupted",),
    "spans": (),
    "corrupt_spans": (),
}


def read_prompts(source: Any, rename: Mapping[str, str] | None = None) -> list[Prompt]:
    """From anything that `read_records` takes, holding prompts or facts."""
    source = list(source) if isinstance(source, Iterator) else source
    is_pipe = isinstance(source, str | os.PathLike) and not os.path.isfile(os.path.expanduser(source))
    if not is_pipe and holds_facts(source, rename):
        return [*read_facts(source, rename)]
    return [_prompt(row) for row in read_rows(source, _COLUMNS, rename=rename)]


def names_a_file(text: object) -> bool:
    """Whether what was given as a prompt is surely meant as a file of prompts, existing or not."""
    if not isinstance(text, str):
        return False
    name = text.lower().removesuffix(".gz")
    if name.endswith((".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")) and len(text.split()) == 1:
        return True
    return name.endswith((".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".json", ".txt")) and os.path.isfile(text)


def _prompt(row: Row) -> Prompt:
    for name in ("answer", "contrast"):
        given = row.values.get(name, "")
        if not all(isinstance(option, str) for option in (given if isinstance(given, list) else [given])):
            raise InterpError(
                f"{row.where}: the {name} {given!r} is not text. Write it in quotes, with any leading space."
            )
    try:
        return Prompt(**row.values)
    except InterpError as error:
        raise InterpError(f"{row.where}: {error}") from None
