"""`interp list`."""

import inspect
import json
from dataclasses import MISSING
from typing import Any

from interp.cli.output import show
from interp.errors import InterpError
from interp.report import Table


def list_all() -> None:
    """List the analyzers, plug-ins included, and the tasks, with their settings."""
    from interp.analyzers.base.registry import analyzer_names
    from interp.inputs.tasks import TASKS

    analyzers = Table(
        ["analyzer", "verb", "what it finds"],
        [[name, *_describe_analyzer(name)] for name in analyzer_names()],
        caption="Run one with `interp trace --with NAME` or `interp fit NAME`, and change a setting with "
        "`--set NAME.KEY=VALUE`.",
    )
    tasks = Table(
        ["task", "what it asks"],
        [[name, _describe(task)] for name, task in TASKS.items()],
        caption="Draw its prompts with `interp trace --task NAME`, and change a setting with `--set task.KEY=VALUE`.",
    )
    show([analyzers, tasks])


def _describe_analyzer(name: str) -> list[list[str]]:
    from interp.analyzers.base.registry import find_analyzer

    try:
        kind = find_analyzer(name)
    except InterpError as error:  # one broken plug-in must not hide the others
        return [[], [str(error), ""]]
    return [[verb for verb, method in (("trace", "run"), ("fit", "fit")) if hasattr(kind, method)], _describe(kind)]


def _describe(kind: type) -> list[str]:
    from interp.analyzers.base.settings import defaults

    settings = ", ".join(f"{key}={_typed(value)}" for key, value in defaults(kind).items())
    return [(inspect.getdoc(kind) or "").partition("\n")[0], *([f"Settings: {settings}"] if settings else []), ""]


def _typed(value: Any) -> str:
    return "(required)" if value is MISSING else value if isinstance(value, str) else json.dumps(value, default=str)
