"""A file of facts: a template with `{}`, the subject that goes there, and the answer."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from interp.engine import Prompt
from interp.errors import InterpError
from interp.inputs.decoding import read_text
from interp.inputs.tables import Row, read_rows

_COLUMNS = {"template": (), "subject": (), "answer": ("target",), "relation": ("relation_id",), "stratum": ()}


@dataclass(frozen=True, kw_only=True)
class Fact(Prompt):
    """A prompt with the span `subject`, which also knows what it asks about."""

    relation: str | None = None
    """Facts of one relation can swap subjects. Without one, those of one template can."""
    stratum: str | None = None
    """The group of relations that it is reported with."""


def read_facts(path: str | os.PathLike[str]) -> list[Fact]:
    """From CSV or JSON Lines with the columns `template`, `subject`, `answer`, and optionally `relation`, `stratum`."""
    return [_fact(row) for row in read_rows(Path(path).expanduser(), _COLUMNS)]


def holds_facts(path: Path) -> bool:
    """Whether a file names the columns `template` and `subject`, and none for a whole prompt."""
    names = re.findall(r'(?im)(?:^|[{,;\t|])\s*"?(\w+)"?\s*(?=[:,;\t|]|$)', read_text(path)[:2000])
    found = {name.lower() for name in names}
    return found >= {"template", "subject"} and not found & {"text", "prompt", "clean", "messages"}


def _fact(row: Row) -> Fact:
    for name in ("template", "subject", "answer"):
        if not isinstance(row.values.get(name), str) or not row.values[name].strip():
            raise InterpError(f"{row.where}: {name!r} is missing, empty or not text.")
    template, subject, answer = (row.values[name].strip() for name in ("template", "subject", "answer"))
    if template.count("{}") != 1:
        raise InterpError(f"{row.where}: the template {template!r:.80} must hold {{}} once, where the subject goes.")
    start = template.index("{}")
    labels = {name: str(row.values[name]).strip() or None for name in ("relation", "stratum") if name in row.values}
    spans = {"subject": (start, start + len(subject))}
    return Fact(template.replace("{}", subject), f" {answer}", spans=spans, **labels)  # type: ignore[arg-type]
