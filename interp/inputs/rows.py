"""A row of named values, and which of a source's columns is which. Text is never trimmed or converted."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.errors import InterpError, suggest
from interp.inputs import limits

Columns = Mapping[str, Sequence[str]]
"""Each wanted column with the other names that it goes by. The first is required."""

USUAL_NAMES: Columns = {
    "text": ("prompt", "sentence", "statement", "question", "content", "messages", "conversations", "input_ids"),
    "image": ("img", "file_name", "filename", "file", "path", "image_path"),
    "audio": ("file_name", "filename", "file", "path", "audio_path"),
}
"""What the column that a model reads is called in a corpus, for each modality."""
ANSWER_COLUMNS: Columns = {
    "answer": ("answers", "correct_answer"),
    "contrast": ("contrasts", "incorrect_answer", "wrong_answer", "wrong_answers"),
}
"""Names that mean an answer in any file. Beside a picture or a pair of prompts, `correct` may be a flag."""
PROMPT_COLUMNS: Columns = {
    "text": (*USUAL_NAMES["text"], "clean", "clean_prompt", "clean_text"),
    "answer": (*ANSWER_COLUMNS["answer"], "correct", "target"),
    "contrast": (*ANSWER_COLUMNS["contrast"], "incorrect", "wrong"),
    "corrupt": ("corrupted", "corrupt_prompt", "corrupted_prompt", "corrupt_text", "corrupted_text"),
    "spans": (),
    "corrupt_spans": (),
}
"""The fields of a `Prompt`, in a file of prompts or of facts."""
LABEL_COLUMN: Columns = {"label": ("labels", "class")}
SPLIT_COLUMNS: Columns = {"group": ("groups", "group_id"), "split": ()}
"""Those that say which rows stay together, and on which side."""
_REMEMBERED_HEADERS = 256
_ID_SUFFIX = re.compile(r"(_token)?_(idx|ids?|index)$")


@dataclass(slots=True)
class Row:
    """One row of a user's data, with its file and line."""

    values: dict[str, Any]
    """The wanted columns that are filled in."""
    where: str
    """File and line, for messages."""
    others: dict[str, Any] = field(default_factory=dict)
    """The other columns that are filled in, under the names that the source gives them."""
    keys: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """What the source calls each wanted column, in lower case and with underscores."""

    @property
    def cells(self) -> dict[str, Any]:
        """All its filled columns, wanted or not."""
        return {**self.others, **self.values}


class NoColumnError(InterpError):
    """The source does not name a column that is needed."""


class Converted(str):
    """A cell that a spreadsheet has changed, so that what was typed is lost. Refused in a wanted column."""

    cause: str


def column_key(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip('"\ufeff').strip().lower())


def names_ids(key: str) -> bool:
    """Whether a column's name says that it holds token ids, as `correct_idx` does."""
    return key == "ids" or key.endswith(("_id", "_ids", "_idx", "_index"))


class ColumnMatcher:
    """Makes rows for one reading of one source. `rename` maps a wanted column to the source's name for it."""

    def __init__(self, columns: Columns, rename: Mapping[str, str] | None, typos: bool) -> None:
        if not isinstance(rename, Mapping | None):
            raise InterpError(f"`columns` is a dict such as {{'text': 'sentence'}}, not {rename!r:.60}.")
        self.rename = dict(rename or {})
        for name, theirs in self.rename.items():
            if name not in columns:
                hint = f" The other way round, it is {theirs}={name}." if str(theirs) in columns else ""
                raise InterpError(
                    f"There is no column {name!r} to fill from {theirs!r}.{hint or suggest(str(name), columns)} "
                    f"The columns read here: {', '.join(columns)}."
                )
        taken = {column_key(theirs) for theirs in self.rename.values()}
        if len(taken) < len(self.rename):
            raise InterpError("Two columns cannot be filled from the same one. Copy it in the data.")
        self._names = {
            name: [column_key(self.rename[name])]
            if name in self.rename
            else [key if key not in taken else "\0" for key in (name, *others)]
            for name, others in columns.items()
        }
        self.columns, self.required, self._typos = columns, next(iter(columns)), typos
        self.unseen = set(self.rename)
        """The renamed columns that no row has had yet."""
        self._matched: dict[tuple[Any, ...], tuple[list[tuple[str, bool]], dict[str, str]]] = {}

    def score(self, cells: Iterable[Any]) -> int:
        """How many wanted columns these cells would name as a header; 0 without the required one."""
        keys = set(map(column_key, cells))
        found = [name for name, names in self._names.items() if keys.intersection(names)]
        return len(found) if self.required in found else 0

    def knows(self, cell: Any) -> bool:
        """Whether it names any wanted column."""
        return any(column_key(cell) in names for names in self._names.values())

    def names_column(self, name: str) -> bool:
        """Whether a header that was read lately has this column, filled in or not."""
        return any(column_key(found) == name for names, _ in self._matched.values() for found, _ in names)

    def no_column(self, where: str, name: str, detail: str) -> InterpError:
        advice = f"If it has another name, give that: --column {name}=NAME, or columns={{{name!r}: NAME}} in Python."
        given = self.rename.get(name, name)
        return NoColumnError(f"{where} has no column {given!r}. {detail}{'' if name in self.rename else f' {advice}'}")

    def check_header(self, header: Sequence[Any], where: str) -> None:
        """For a source whose rows all have the same columns."""
        _, found = self._match(tuple(header), where)
        if missing := [name for name in (self.required, *self.rename) if name not in found]:
            raise self.no_column(where, missing[0], f"It has: {_listed(header)}.")

    def from_record(self, record: Any, where: str) -> Row:
        """From a mapping of names to values, or from the required column's value alone."""
        if isinstance(record, Mapping) and not (
            self.required == "audio" and "sampling_rate" in record and "array" in record
        ):
            return self.from_values(tuple(record), record.values(), where)
        if not isinstance(record, str) and self.required not in ("image", "audio"):
            raise InterpError(f"{where}: expected an object with {self.required!r}, not {record!r:.60}.")
        return self.from_values((self.required,), [record], where)

    def from_values(self, header: tuple[Any, ...], values: Iterable[Any], where: str) -> Row:
        """From values of any type, among which None, NaN and an empty string are missing."""
        names, keys = self._match(header, where)
        row = Row({}, where, {}, keys)
        for (name, wanted), cell in zip(names, values, strict=False):
            if wanted and isinstance(cell, Converted):
                raise InterpError(f"{where}: {name!r} {cell.cause}")
            if name and not _is_blank(cell):
                (row.values if wanted else row.others)[name] = str(cell) if isinstance(cell, str) else cell
        if self.required not in row.values:
            if self.required not in keys:
                raise self.no_column(where, self.required, f"It has: {_listed(header)}.")
            raise InterpError(f"{where}: {self.required!r} is missing or empty.")
        return row

    def maker(self, header: tuple[Any, ...], where: str) -> Callable[[list[str], str], Row]:
        """`from_values` for the plain strings of a CSV's rows, which may number millions."""
        names, keys = self._match(header, where)
        places = [(i, name, wanted) for i, (name, wanted) in enumerate(names) if name]
        required = self.required

        def make(cells: list[str], where: str) -> Row:
            values, others = {}, {}
            for i, name, wanted in places:
                if cell := cells[i]:
                    if wanted:
                        values[name] = cell
                    else:
                        others[name] = cell
            return Row(values, where, others, keys) if required in values else self.from_values(header, cells, where)

        return make

    def _match(self, header: tuple[Any, ...], where: str) -> tuple[list[tuple[str, bool]], dict[str, str]]:
        """Each cell's name in the row, with whether it is wanted; and the row's `keys`."""
        if (matched := self._matched.get(header)) is None:
            if len(self._matched) >= _REMEMBERED_HEADERS:
                self._matched.clear()
            limits.check_columns(len(header), where)
            wanted = self._wanted(header, where)
            self.unseen.difference_update(wanted)
            names = list(zip(_distinct(header, wanted), map(bool, wanted), strict=True))
            keys = {name: column_key(cell) for name, cell in zip(wanted, header, strict=True) if name}
            matched = self._matched[header] = names, keys
        return matched

    def _wanted(self, header: tuple[Any, ...], where: str) -> list[str | None]:
        keys = [column_key(cell) for cell in header]
        known = {key: name for name, (own, *more) in self._names.items() for key in ([own] if own in keys else more)}
        known = self._id_columns(keys, {known[key] for key in keys if key in known}) | known
        names = [known.get(key) for key in keys]
        if name := next((name for name in self.columns if names.count(name) > 1), None):
            first, second, *_ = (cell for cell, found in zip(header, names, strict=True) if found == name)
            if column_key(first) == column_key(second):
                raise InterpError(f"{where}: the column {name!r} appears twice.")
            raise InterpError(
                f"{where}: both {first!r} and {second!r} could be the {name}. Choose one: --column {name}={first}, "
                f"or columns={{{name!r}: {first!r}}} in Python."
            )
        if self.required not in names:  # that is the fault to report
            return names
        # A name of two words is close to too many others (`corrupt_spans` to `corrupt_answer`).
        absent = [name for name in self.columns if name not in (*names, *self.rename) and "_" not in name]
        for cell, key, found in zip(header, keys, names, strict=True):
            if self._typos and found is None and "text" in absent and key in ("instruction", "input", "query"):
                raise InterpError(
                    f"{where}: the column {cell!r} would be ignored. If it is the prompt, give --column text={cell}, "
                    f"or columns={{'text': {cell!r}}} in Python. If not, rename it."
                )
            if self._typos and found is None and ":" not in key and (hint := suggest(key, absent, cutoff=0.75)):
                if names_ids(key) and (meant := _ID_SUFFIX.sub("", key)) in ANSWER_COLUMNS:
                    hint = f" Does it hold token ids? Then give --column {meant}={cell}, or `columns` in Python."
                raise InterpError(f"{where}: the column {cell!r} would be ignored.{hint} If not, rename it.")
        return names

    def _id_columns(self, keys: Sequence[str], filled: set[str]) -> dict[str, str]:
        """Answers as token ids: `answer_token_id`, or a pair such as `correct_idx` and `incorrect_idx`. One of those
        alone may number the options of a quiz."""
        free = [name for name in ANSWER_COLUMNS if name in self.columns and name not in (*filled, *self.rename)]
        stems = {key: _ID_SUFFIX.sub("", key) for key in keys if names_ids(key)}
        found = {key: name for name in free for key, stem in stems.items() if stem in self._names[name]}
        return {key: name for key, name in found.items() if "_token_" in key or len(set(found.values())) == 2}


def _distinct(header: Sequence[Any], wanted: Sequence[str | None]) -> Iterable[str]:
    """A column that would share a name with another is numbered, as `text_2`. One with no name stays so."""
    used = set(filter(None, wanted))
    count: dict[str, int] = {}
    for cell, name in zip(header, wanted, strict=True):
        if name is None:
            name = base = str(cell).strip().strip("\ufeff")
            while name and name in used:
                count[base] = count.get(base, 1) + 1
                name = f"{base}_{count[base]}"
            used.add(name)
        yield name


def _listed(header: Sequence[Any]) -> str:
    return ", ".join(f"{cell!r:.40}" for cell in header[:12]) + (", ..." if len(header) > 12 else "") or "none"


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell) or (isinstance(cell, float) and math.isnan(cell))
