"""A file of facts: a template with `{}`, the subject that goes there, and the answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from interp.engine import Prompt
from interp.errors import InterpError
from interp.inputs.records import read_records
from interp.inputs.rows import PROMPT_COLUMNS, NoColumnError, Row

FACT_COLUMNS = {
    "template": (),
    "subject": (),
    "answer": PROMPT_COLUMNS["answer"],
    "relation": ("relation_id",),
    "stratum": (),
    "contrast": PROMPT_COLUMNS["contrast"],
    "corrupt": PROMPT_COLUMNS["corrupt"],
}


@dataclass(frozen=True, kw_only=True)
class Fact(Prompt):
    """A prompt with the span `subject`, which also knows what it asks about."""

    relation: str | None = None
    """Facts of one relation can swap subjects. Without one, those of one template can."""
    stratum: str | None = None
    """The group of relations that it is reported with."""


def read_facts(source: Any, rename: Mapping[str, str] | None = None) -> list[Fact]:
    """From the columns `template`, `subject`, `answer`, and optionally `relation`, `stratum`, `contrast`, `corrupt`."""
    return [_fact(row) for row in read_records(source, FACT_COLUMNS, columns=rename)]


def _fact(row: Row) -> Fact:
    if "subject" not in row.keys:
        raise NoColumnError(f"{row.where}: 'subject' is missing, which goes into the template.")
    for name in ("template", "subject", "answer"):
        if not isinstance(row.values.get(name), str) or not row.values[name].strip():
            raise InterpError(f"{row.where}: {name!r} is missing, empty or not text.")
    template, subject, answer = (row.values[name].strip() for name in ("template", "subject", "answer"))
    if template.count("{}") != 1:
        raise InterpError(f"{row.where}: the template {template!r:.80} must hold {{}} once, where the subject goes.")
    start = template.index("{}")
    labels = {name: str(row.values[name]).strip() or None for name in ("relation", "stratum") if name in row.values}
    spans = {"subject": (start, start + len(subject))}
    for name in (name for name in ("contrast", "corrupt") if not isinstance(row.values.get(name, ""), str)):
        raise InterpError(f"{row.where}: {name!r} is not text.")
    contrast = f" {rival}" if (rival := row.values.get("contrast", "").strip()) else None
    text, corrupt = template.replace("{}", subject), row.values.get("corrupt")
    return Fact(text, f" {answer}", contrast, corrupt, spans=spans, **labels)  # type: ignore[arg-type]
