"""A probe's figures hold for texts of the form that it was fitted on: chats, or those of a template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.probes.data.transcripts import spoken
from interp.engine import Tokenized
from interp.errors import InterpError

_ANYWAY = "To see how it carries over to another form, set check_form=False."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedOnForm(Artifact):
    check_form: bool = True
    """Whether to refuse prompts that are not chats, or not in the template, where the fitted texts were."""

    def _refuse_other_form(self, fitted_with: Mapping[str, Any], prompts: Sequence[Tokenized]) -> None:
        given = [prompt.prompt.text for prompt in prompts] if self.check_form else []
        if fitted_with.get("chat") and any(isinstance(text, str) for text in given):
            raise InterpError(
                f"The probe was fitted on chats, and these are plain texts. Give messages, or use --chat. {_ANYWAY}"
            )
        wording = [literal for literal, *_ in Formatter().parse(fitted_with.get("template") or "")]
        if any(part not in text for text in filter(None, map(spoken, given)) for part in wording):
            raise InterpError(
                f"The probe was fitted on texts in the template {fitted_with['template']!r:.80}, which these prompts "
                f"do not follow. Fill it in yourself. {_ANYWAY}"
            )
