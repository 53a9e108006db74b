"""The form of a probe's texts: chats, or a template filled from a row. Its figures hold only for that form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.display import Findings
from interp.analyzers.probes.data.transcripts import spoken
from interp.engine import Tokenized
from interp.errors import InterpError, suggest

_ANYWAY = "To see how it carries over to another form, set check_form=False."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedOnForm(Artifact[Findings]):
    """An artifact that refuses prompts of another form than its own."""

    check_form: bool = True
    """Whether to refuse prompts that are not chats, or not in the template, where the fitted texts were."""

    def _refuse_other_form(self, chat: bool, template: str | None, prompts: Sequence[Tokenized]) -> None:
        given = [prompt.prompt.text for prompt in prompts] if self.check_form else []
        if chat and any(isinstance(text, str) for text in given):
            raise InterpError(
                f"The probe was fitted on chats, and these are plain texts. Give messages, or use --chat. {_ANYWAY}"
            )
        wording = [literal for literal, *_ in Formatter().parse(template or "")]
        if any(part not in text for text in filter(None, map(spoken, given)) for part in wording):
            raise InterpError(
                f"The probe was fitted on texts in the template {template!r:.80}, which these prompts "
                f"do not follow. Fill it in yourself. {_ANYWAY}"
            )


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
