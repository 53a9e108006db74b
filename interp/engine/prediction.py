"""Next-token predictions, and the scores of a prompt's answer and contrast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.capture.text import capture_at
from interp.engine.prompts.answers import Answers
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.errors import InterpError

_TOP = 5
_TEN_TIMES = 2.3
"""In logits."""


@dataclass(frozen=True, repr=False)
class Prediction:
    """The likeliest next tokens and the answer's scores, which are None without an answer or a contrast."""

    top_ids: list[int]
    top_tokens: list[str]
    top_probs: list[float]
    answer_prob: float | None
    """Summed over the alternatives."""
    contrast_prob: float | None
    answer_rank: int | None
    """Of the best alternative's first token; 1 is the top prediction."""
    logit_diff: float | None
    """Mean answer minus mean contrast. For sequences, their log-probabilities."""
    cautions: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        top = ", ".join(
            f"{token!r} {prob:.1%}" for token, prob in zip(self.top_tokens[:3], self.top_probs, strict=False)
        )
        scores = {name: getattr(self, name) for name in ("answer_prob", "answer_rank", "logit_diff")}
        shown = (
            f"{name}={value if isinstance(value, int) else f'{value:.3g}'}"
            for name, value in scores.items()
            if value is not None
        )
        return f"Prediction({', '.join([top, *shown])})"


def summarise(
    model: Runner,
    answers: Answers,
    logits: Float[Tensor, "vocab"],
    sequence_log_probs: Float[Tensor, "option"] | None = None,
) -> Prediction:
    """Score next-token logits. Answers that are sequences need their own log-probabilities, in order."""
    if not (logits < torch.inf).all():
        raise InterpError("The model's logits are not finite. Is an edit too strong, or the precision too low?")
    log_probs = logits.cpu().double().log_softmax(-1)
    top = log_probs.topk(min(_TOP, len(log_probs)))
    scores = log_probs[answers.answer_ids + answers.contrast_ids] if sequence_log_probs is None else sequence_log_probs
    answer, contrast = scores[: len(answers.answer)], scores[len(answers.answer) :]
    return Prediction(
        top.indices.tolist(),
        model.vocabulary.tokens(top.indices.tolist(), alone=True),
        top.values.exp().tolist(),
        float(answer.exp().sum()) if len(answer) else None,
        float(contrast.exp().sum()) if len(contrast) else None,
        int((log_probs > log_probs[answers.answer_ids].max()).sum()) + 1 if len(answer) else None,
        float(answer.mean() - contrast.mean()) if len(contrast) else None,
    )


def score_sequences(
    model: Runner,
    prompt: Tokenized,
    answers: Answers,
    sites: Sequence[str] = ("logits",),
    read: Callable[[Activations], Float[Tensor, "*readout 1 position vocab"]] = lambda acts: acts["logits"],
) -> Float[Tensor, "*readout option"]:
    """The log-probability of each answer, then each contrast, under teacher forcing."""
    totals = []
    for option in (*answers.answer, *answers.contrast):  # one by one: to an edit, the rows of a batch are prompts
        log_probs = read(capture_at(model, prompt.continued(option[:-1]), sites, ["predicting"])).cpu().double()
        totals.append(log_probs.log_softmax(-1)[..., 0, range(len(option)), option].sum(-1))
    return torch.stack(totals, dim=-1)


def unspaced(prompt: Tokenized) -> list[str]:
    """The answers and contrasts that were typed without a leading space, and not marked `verbatim`."""
    given = (prompt.prompt.answer, prompt.prompt.contrast) if not prompt.prompt.verbatim else ()
    options = [option for typed in given for option in (typed if isinstance(typed, list) else [typed])]
    return [option for option in options if isinstance(option, str) and not option[0].isspace()]


def spacing_doubts(model: Runner, prompt: Tokenized, logits: Float[Tensor, "vocab"]) -> list[str]:
    """Cautions for an answer typed without a space, where the model much prefers it with one."""
    if (prompt.text or "").endswith(" ") and prompt.prompt.answer is None and not prompt.prompt.verbatim:
        return [f"The prompt {prompt} ends in a space. A word's token includes its space, so no word can follow."]
    for option in unspaced(prompt):
        bare, spaced = map(model.vocabulary.encode_apart, (option, f" {option}"))
        if len(spaced) <= len(bare) and (gap := float(logits[spaced[0]] - logits[bare[0]])) > _TEN_TIMES:
            return [
                f"{option!r} was scored as typed, but after {prompt} the model finds {' ' + option!r}, with "
                f"a space, likelier by {gap:.1f} logits. Give verbatim=True (--verbatim) if none is missing."
            ]
    return []
