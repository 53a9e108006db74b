"""A text made from a row's columns, so that a probe can be trained with no generations of the model's."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from interp.analyzers.probes.transcripts import spoken
from interp.engine import Tokenized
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


def unlike_fitted(fitted_with: Mapping[str, Any], prompts: Sequence[Tokenized]) -> list[str]:
    """Cautions for prompts that lack the form, a `chat` or a `template`, which the fitted texts had."""
    given, cautions = [prompt.prompt.text for prompt in prompts], []
    if fitted_with.get("chat") and any(isinstance(text, str) for text in given):
        cautions.append("The probe was fitted on chats, and these are plain texts. Give messages, or use --chat.")
    wording = [literal for literal, *_ in Formatter().parse(fitted_with.get("template") or "")]
    if any(part not in text for text in filter(None, map(spoken, given)) for part in wording):
        cautions.append(
            f"The probe was fitted on texts in the template {fitted_with['template']!r:.80}, which these prompts do "
            "not follow. Fill it in yourself."
        )
    return cautions
