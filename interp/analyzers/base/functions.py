"""A function of the user's, given as itself or, on the command line, by where it is."""

import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from interp.errors import InterpError, first_line, suggest

Function = Callable[..., Any] | str


def find_function(given: Function, setting: str) -> Callable[..., Any]:
    """`grade.py:is_wrong` or `my_package.grading:is_wrong`. Only what the user types is ever imported."""
    if not isinstance(given, str):
        return given
    place, _, name = given.rpartition(":")
    if not place:
        column = f" To fit on a column of that name, give columns={{'label': {given!r}}}, or --column." * (
            setting == "label"
        )
        raise InterpError(
            f"`{setting}` is a function, or FILE.py:NAME or MODULE:NAME to import one, not {given!r}.{column}"
        )
    try:
        is_file = place.endswith(".py")
        names = runpy.run_path(str(Path(place).expanduser())) if is_file else vars(pkgutil.resolve_name(place))
    except Exception as error:  # the user's code can fail in any way
        raise InterpError(f"`{setting}`: importing {place} failed: {first_line(error)}") from error
    if not callable(names.get(name)):
        raise InterpError(f"`{setting}`: {place} has no function {name!r}.{suggest(name, names)}")
    return names[name]


def call(function: Callable[..., Any], setting: str, argument: Any, where: str) -> Any:
    try:
        return function(argument)
    except Exception as error:
        raise InterpError(f"{where}: `{setting}` raised {type(error).__name__}: {first_line(error)}") from error
