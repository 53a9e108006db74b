"""`interp list`."""

import inspect
import json
import textwrap
from dataclasses import MISSING
from typing import Annotated, Any

import typer

from interp.cli.output import show
from interp.errors import InterpError
from interp.questions import QUESTIONS
from interp.report import Block, Heading, Note, Table

BY_QUESTION = "\b\nAnalyzers, by question (`interp list NAME` explains one):\n" + "\n".join(
    f"  {question}\n"
    + textwrap.fill(", ".join(names), 76, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    for question, names in QUESTIONS.items()
)
"""For `--help`, which leaves a paragraph that starts with that character as it is."""


def list_all(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="An analyzer or a task, to explain.")] = None,
) -> None:
    """List the analyzers by question, or explain one's settings."""
    from interp.analyzers.base.registry import analyzer_names, find_analyzer
    from interp.inputs.tasks import TASKS

    if name is not None:
        show(explained(name, TASKS.get(name) or find_analyzer(name)))
        return
    listed = {name for names in QUESTIONS.values() for name in names}
    groups = {**QUESTIONS, "Plug-ins": [name for name in analyzer_names() if name not in listed]}
    rows: list[list[Any]] = []
    for question, names in groups.items():
        rows += [["", "", ["", question] if rows else question], *map(_row, names)] if names else []
    analyzers = Table(
        ["analyzer", "verb", "what it finds"],
        rows,
        caption="Run one with `interp trace --with NAME` or `interp fit NAME`. `interp list NAME` explains its "
        "settings.",
        marked=[index for index, row in enumerate(rows) if not row[0]],
    )
    tasks = Table(
        ["task", "what it asks"],
        [[name, summary(task)] for name, task in TASKS.items()],
        caption="Draw its prompts with `interp trace --task NAME`, and change a setting with `--set task.KEY=VALUE`.",
    )
    show([analyzers, tasks])


def explained(name: str, kind: type) -> list[Block]:
    """Its settings, and those of what it fits."""
    blocks: list[Block] = [Heading(name, ", ".join(verbs(kind))), Note(summary(kind))]
    blocks.append(Table.of(setting_rows(kind), caption="Change one with --set KEY=VALUE, or as a keyword in Python."))
    if fitted := getattr(kind, "artifact_type", None):
        blocks.append(Table.of(setting_rows(fitted), "Once fitted, with --with ./FOLDER or `artifact.using(...)`"))
    return blocks


def setting_rows(kind: type) -> list[dict[str, str]]:
    from interp.analyzers.base.settings import defaults, meanings

    said = meanings(kind)
    return [{"setting": key, "default": _typed(value), "meaning": said[key]} for key, value in defaults(kind).items()]


def summary(kind: type) -> str:
    return " ".join((inspect.getdoc(kind) or "").partition("\n\n")[0].split())


def verbs(kind: type) -> list[str]:
    return [verb for verb, method in (("trace", "run"), ("fit", "fit")) if hasattr(kind, method)]


def _row(name: str) -> list[str]:
    from interp.analyzers.base.registry import find_analyzer

    try:
        kind = find_analyzer(name)
    except InterpError as error:  # one broken plug-in must not hide the others
        return [name, "", str(error)]
    return [name, ", ".join(verbs(kind)), summary(kind)]


def _typed(value: Any) -> str:
    return "(required)" if value is MISSING else value if isinstance(value, str) else json.dumps(value, default=str)
