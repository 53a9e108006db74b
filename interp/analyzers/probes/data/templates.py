"""A text made from a row's columns, so that a probe can be trained with no generations of the model's."""

from collections.abc import Mapping
from string import Formatter
from typing import Any

from interp.errors import InterpError, suggest


def named_in(template: str) -> list[str]:
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise InterpError(f"The template cannot be read: {error}. Write a brace of the text's own twice.") from None
    if not names:
        raise InterpError("The template names no column, so every text would be the same. Put {text} in it.")
    if "label" in names:
        raise InterpError("The template holds {label}, so the probe would read the answer off the page. Remove it.")
    return names


def filled(template: str, columns: Mapping[str, Any]) -> str:
    for name in named_in(template):
        if name not in columns:
            raise InterpError(
                f"the template's {{{name}}} is not among this row's filled columns: {', '.join(columns)}."
                f"{suggest(name, columns)}"
            )
    try:
        return template.format_map(columns)
    except (ValueError, TypeError) as error:
        raise InterpError(f"the template cannot be filled: {error}.") from None
