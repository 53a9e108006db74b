"""Next-token predictions, and the scores of a prompt's answer and contrast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.capture.text import capture_at
from interp.engine.prompts.answers import Answers
from interp.engine.prompts.prompt import AssumedId
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.errors import InterpError

_TOP = 5
_TEN_TIMES = 2.3
"""In logits."""
_Readout = Callable[[Activations], Float[Tensor, "*readout 1 position vocab"]]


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
    read: _Readout = itemgetter("logits"),
) -> Float[Tensor, "*readout option"]:
    """The log-probability of each answer, then each contrast, under teacher forcing."""
    options = (*answers.answer, *answers.contrast)  # one by one: to an edit, the rows of a batch are prompts
    return torch.stack([score_tokens(model, prompt, option, sites, read).sum(-1) for option in options], dim=-1)


def score_tokens(
    model: Runner,
    prompt: Tokenized,
    ids: list[int],
    sites: Sequence[str] = ("logits",),
    read: _Readout = itemgetter("logits"),
) -> Float[Tensor, "*readout token"]:
    """The log-probability of each token of a continuation."""
    logits = read(capture_at(model, prompt.continued(ids[:-1]), sites, ["predicting"])).cpu().double()
    return logits.log_softmax(-1)[..., 0, range(len(ids)), ids]


def doubtful_answers(prompt: Tokenized) -> list[str | int]:
    """Answers that only the model can settle: text without a leading space, and a file's number taken for an id."""
    given = prompt.prompt
    if given.verbatim:
        return []
    options = [
        one for typed in (given.answer, given.contrast) for one in (typed if isinstance(typed, list) else [typed])
    ]
    unspaced = [option for option in options if isinstance(option, str) and not option[0].isspace()]
    return [*unspaced, *([given.answer] if isinstance(given.answer, AssumedId) and prompt.text else [])]


def refuse_mistyped(model: Runner, prompt: Tokenized, logits: Float[Tensor, "vocab"]) -> None:
    """Refuse an answer where the model expects the same one in another form: with a space, or as a number."""
    for option in doubtful_answers(prompt) if model.tokenizer is not None else ():
        bare, spaced = map(model.vocabulary.encode_apart, (str(option), f" {option}"))
        if isinstance(option, int):
            number = logits[[bare[0], spaced[0]]].max()
            if number - logits[option] > 2 * _TEN_TIMES and (logits > number).sum() < _TOP:
                raise InterpError(
                    f"The answer {option} would be scored as a token id, {model.vocabulary.tokens([option])[0]!r}, but "
                    f"after {prompt} the model expects a number. Write it as text, {f' {option}'!r}; or, if it is an "
                    "id, name its column 'answer_token_id'."
                )
        elif len(spaced) <= len(bare) and (gap := float(logits[spaced[0]] - logits[bare[0]])) > _TEN_TIMES:
            raise InterpError(
                f"{option!r} has no leading space, but after {prompt} the model finds {' ' + option!r}, with a space, "
                f"likelier by {gap:.1f} logits. Write that; for a whole file, give --add-spaces, or add_spaces=True to "
                "interp.prompts. If it is meant as typed, give verbatim=True (--verbatim)."
            )


def prompt_cautions(prompt: Tokenized) -> list[str]:
    """For a prompt whose top prediction is explained."""
    if (prompt.text or "").endswith(" ") and prompt.prompt.answer is None and not prompt.prompt.verbatim:
        return [f"The prompt {prompt} ends in a space. A word's token includes its space, so no word can follow."]
    return []
