"""A file or table of prompts."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from interp.engine import Prompt
from interp.errors import InterpError, located, warn
from interp.inputs.fact_files import FACT_COLUMNS, read_facts
from interp.inputs.folders import SUFFIXES, folder_kind
from interp.inputs.labels import read_name
from interp.inputs.records import read_records
from interp.inputs.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, USUAL_NAMES, Columns, NoColumnError, Row, column_key

_TEXT_COLUMNS = {**PROMPT_COLUMNS, "group": ()}
"""`group` is asked for only when it is renamed, since a column such as `subgroup` is no misspelling of it."""
_MEDIA_COLUMNS = {**ANSWER_COLUMNS, "corrupt": PROMPT_COLUMNS["corrupt"]}


def read_prompts(source: Any, rename: Mapping[str, str] | None = None) -> list[Prompt]:
    """From anything that `read_records` takes, holding prompts, or else images, sounds or facts."""
    source = list(source) if isinstance(source, Iterator) else source
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is not None and path.is_dir():
        kind = folder_kind(path)
        return _media_prompts(kind, USUAL_NAMES[kind], source, rename)
    readers: list[tuple[Columns, Callable[..., Sequence[Prompt]]]] = [
        (_TEXT_COLUMNS, _text_prompts),
        *(({kind: (), **_MEDIA_COLUMNS}, partial(_media_prompts, kind, ())) for kind in SUFFIXES),
        (FACT_COLUMNS, read_facts),
    ]
    named = set(rename) if isinstance(rename, Mapping) else set()
    missing = []
    for _, read in [reader for reader in readers if named <= reader[0].keys()] or readers[:1]:
        try:
            return [*read(source, rename)]
        except NoColumnError as error:
            missing.append(error)
    raise missing[0]


def _text_prompts(source: Any, rename: Mapping[str, str] | None) -> list[Prompt]:
    rows = list(read_records(source, _TEXT_COLUMNS if "group" in (rename or ()) else PROMPT_COLUMNS, columns=rename))
    _warn_of_unread(rows)
    return list(map(_prompt, rows))


def _media_prompts(kind: str, names: Sequence[str], source: Any, rename: Mapping[str, str] | None) -> list[Prompt]:
    """`answer` and `contrast` are classes, and `corrupt` is a path from the folder of the file that lists it."""
    columns = {kind: names, **_MEDIA_COLUMNS}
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
        words = set() if ":" in theirs else set(column_key(theirs).split("_"))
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
    """A column `span:subject` holds that span's substring, and `corrupt_span:subject` the corrupt text's."""
    values = dict(row.values)
    with located(row.where):
        for column, substring in row.others.items():
            kind, _, name = column.partition(":")
            if (field := f"{column_key(kind).removesuffix('s')}s") in ("spans", "corrupt_spans") and name.strip():
                given = values.get(field, {})
                if not isinstance(given, Mapping) or name.strip() in given:
                    raise InterpError(f"The column {column!r} clashes with another that gives spans.")
                span = substring if isinstance(substring, list | tuple) else str(substring)
                values[field] = {**given, name.strip(): span}
        groups = (cell for column, cell in row.cells.items() if column_key(column) == "group")
        values["group"] = read_name(values.get("group", next(groups, None)))
        return Prompt(**values)
