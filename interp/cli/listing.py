"""`interp list`."""

import inspect
import json
from dataclasses import MISSING
from typing import Any

from interp.cli.output import show
from interp.errors import InterpError
from interp.report import Table


def list_all() -> None:
    """List the analyzers and their settings, plug-ins included."""
    from interp.analyzers.registry import analyzer_names

    caption = "Run one with `interp trace --with NAME`, and change a setting with `--set NAME.KEY=VALUE`."
    show(
        [Table(["analyzer", "what it finds"], [[name, _describe(name)] for name in analyzer_names()], caption=caption)]
    )


def _describe(name: str) -> list[str]:
    from interp.analyzers.registry import find_analyzer
    from interp.analyzers.settings import defaults

    try:
        analyzer = find_analyzer(name)
    except InterpError as error:  # one broken plug-in must not hide the others
        return [str(error), ""]
    settings = ", ".join(f"{key}={_typed(value)}" for key, value in defaults(analyzer).items())
    return [(inspect.getdoc(analyzer) or "").partition("\n")[0], *([f"Settings: {settings}"] if settings else []), ""]


def _typed(value: Any) -> str:
    return "(required)" if value is MISSING else value if isinstance(value, str) else json.dumps(value, default=str)
