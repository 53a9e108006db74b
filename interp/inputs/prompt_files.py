"""A file or table of prompts."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from interp.engine import Prompt
from interp.errors import InterpError, located, warn
from interp.inputs.fact_files import holds_facts, read_facts
from interp.inputs.folders import SUFFIXES, folder_kind
from interp.inputs.records import first_values, read_records
from interp.inputs.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, USUAL_NAMES, Row, column_key


def read_prompts(source: Any, rename: Mapping[str, str] | None = None) -> list[Prompt]:
    """From anything that `read_records` takes, holding prompts, facts, images or sounds."""
    source = list(source) if isinstance(source, Iterator) else source
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is not None and path.is_dir():
        return _media_prompts(source, folder_kind(path), rename)
    if path is None or path.is_file():  # a pipe cannot be looked into first
        if holds_facts(source, rename):
            return [*read_facts(source, rename)]
        if kind := _media_column(source, rename):
            return _media_prompts(source, kind, rename)
    rows = list(read_records(source, PROMPT_COLUMNS, columns=rename))
    _warn_of_unread(rows)
    return list(map(_prompt, rows))


def _media_column(source: Any, rename: Mapping[str, str] | None) -> str | None:
    """`image` or `audio`, if the user names that column, or the first row has it and no text."""
    if isinstance(rename, Mapping) and (named := rename.keys() & {"text", *SUFFIXES}):
        return None if "text" in named else min(named)
    if text := first_values(source, {"text": PROMPT_COLUMNS["text"]}):
        return None
    for kind in SUFFIXES:
        first = first_values(source, {kind: ()})
        if first or (first == {} and text is None):
            return kind
    return None


def _media_prompts(source: Any, kind: str, rename: Mapping[str, str] | None) -> list[Prompt]:
    """`answer` and `contrast` are classes, and `corrupt` is a path from the folder of the file that lists it."""
    columns = {kind: USUAL_NAMES[kind], **ANSWER_COLUMNS, "corrupt": PROMPT_COLUMNS["corrupt"]}
    listing = Path(source).expanduser() if isinstance(source, str | os.PathLike) else Path()
    prompts = []
    for row in read_records(source, columns, columns=rename):
        given, corrupt = row.values.pop(kind), row.values.pop("corrupt", None)
        if isinstance(corrupt, str):
            corrupt = (listing if listing.is_dir() else listing.parent) / Path(corrupt).expanduser()
        with located(row.where):
            prompts.append(Prompt(Path(given) if isinstance(given, str) else given, corrupt=corrupt, **row.values))
    return prompts


def with_spaces(prompt: Prompt) -> Prompt:
    """With a space before each answer and contrast that has none, since a spreadsheet's cells seldom do."""

    def spaced(given: Any) -> Any:
        if isinstance(given, list):
            return list(map(spaced, given))
        return f" {given}" if isinstance(given, str) and not given[:1].isspace() else given

    return replace(prompt, answer=spaced(prompt.answer), contrast=spaced(prompt.contrast))


def _warn_of_unread(rows: list[Row]) -> None:
    """Of columns such as `Wrong verb`, whose names suggest a field that no row has."""
    filled = {name for row in rows for name in row.values}
    guesses: dict[str, str] = {}
    for theirs in dict.fromkeys(name for row in rows for name in row.others):
        words = set(column_key(theirs).split("_"))
        meant = [name for name in ("contrast", "corrupt", "answer") if words & {name, *PROMPT_COLUMNS[name]}]
        if meant and meant[:2] != ["corrupt", "answer"] and meant[0] not in filled:  # a `corrupt_answer` is no prompt
            guesses.setdefault(meant[0], theirs)
    if guesses:
        flags = " ".join(f"--column {name}={theirs!r}" for name, theirs in guesses.items())
        warn(
            f"These prompts have no {' and no '.join(guesses)}. To use columns that were passed over, give "
            f"columns={guesses!r}, or on the command line {flags}."
        )


def _prompt(row: Row) -> Prompt:
    for name in ("answer", "contrast"):
        given = row.values.get(name, "")
        if not all(isinstance(option, str) for option in (given if isinstance(given, list) else [given])):
            raise InterpError(
                f"{row.where}: the {name} {given!r} is not text. Write it in quotes, with any leading space."
            )
    with located(row.where):
        return Prompt(**row.values)
