"""`interp trace --with memorisation`: which windows of some texts the model reproduces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from interp.analyzers.base.settings import checked
from interp.analyzers.steering.gss.audit_view import AuditedWindow, MemorisationFindings, MemorisationResult
from interp.analyzers.steering.gss.reference import Reference
from interp.analyzers.steering.gss.windows import Windowing
from interp.analyzers.steering.passages import require_language_model, text_ids
from interp.engine import Model, Prompt


@checked
@dataclass(frozen=True, kw_only=True)
class Memorisation(Windowing):
    """Which windows of these texts the model reproduces word for word. Texts may be longer than its context."""

    reference: Any = None
    """A model that has not seen the texts. By default the model itself, with two tokens of context."""

    name: ClassVar[str] = "memorisation"
    result_type: ClassVar[type] = MemorisationResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> MemorisationResult:
        reference = Reference(require_language_model(model), self.reference)
        texts = [text_ids(model, prompt.text, f"Text {index}") for index, prompt in enumerate(prompts)]
        windows, scores = self.audit(model, texts)
        chosen = scores.reproduced.nonzero()[:, 0].tolist()
        losses = (-reference.logprobs([windows[i].passage for i in chosen]).mean(1)).tolist() if chosen else []
        controls = dict(zip(chosen, losses, strict=True))
        records = [
            AuditedWindow(
                text=window.text,
                first=window.first,
                reproduced=index in controls,
                accuracy=float(scores.correct[index].double().mean()),
                loss=-float(scores.logprob[index].mean()),
                reference_loss=controls.get(index),
                correct=scores.correct[index].tolist(),
            )
            for index, window in enumerate(windows)
        ]
        findings = MemorisationFindings(len(chosen), reference.name, records)
        result = MemorisationResult.of(
            replace(self, reference=reference.given), model, [], findings, cautions=self.too_short(texts)
        )
        # `of` would refuse a text that is longer than the context.
        given = [
            {"text": p.text, "token_ids": ids, "tokens": model.vocabulary.tokens(ids)}
            for p, ids in zip(prompts, texts, strict=True)
        ]
        return replace(result, prompts=given)
