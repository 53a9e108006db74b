"""A file or table of prompts."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from interp.engine import Prompt
from interp.errors import InterpError
from interp.inputs.fact_files import holds_facts, read_facts
from interp.inputs.tables import Row, as_row, read_rows

_COLUMNS = {
    "text": ("prompt", "clean", "messages"),
    "answer": ("answers", "correct", "target"),
    "contrast": ("contrasts", "incorrect"),
    "corrupt": ("corrupted",),
    "spans": (),
    "corrupt_spans": (),
}


def read_prompts(source: Any) -> list[Prompt]:
    """From a CSV or JSON Lines file of prompts or of facts, a DataFrame, or a list of dicts."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return [*read_facts(path)] if holds_facts(path) else [_prompt(row) for row in read_rows(path, _COLUMNS)]
    if hasattr(source, "notna"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if not isinstance(source, Iterable):
        raise InterpError(f"Prompts come from a file, a DataFrame or a list of dicts, not a {type(source).__name__}.")
    return [_prompt(as_row(record, f"row {i}", _COLUMNS)) for i, record in enumerate(source)]


def names_a_file(text: object) -> bool:
    """Whether what was given as a prompt is surely meant as a file of prompts, existing or not."""
    if not isinstance(text, str) or not text.lower().endswith((".csv", ".tsv", ".jsonl")):
        return False
    return len(text.split()) == 1 or os.path.isfile(text)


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
