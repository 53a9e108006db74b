"""A prompt's prediction as analyzers record and show it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from interp.engine import Answers, Model, Prediction, Tokenized
from interp.report import Block, Fold, Note, Table, Tokens, join_tokens, number, percent, quoted

_LISTED_PROMPTS = 24


@dataclass(frozen=True, kw_only=True, repr=False)
class ExplainedPrediction(Prediction):
    """A prediction with the answer and contrast that an analyzer explains, as tokens and as text."""

    answer_given: bool
    """If not, the answer is the top prediction."""
    answer_ids: list[list[int]]
    answer: list[str]
    contrast_ids: list[list[int]]
    contrast: list[str]


def record_prediction(
    model: Model, prompt: Tokenized, answers: Answers, logits: Tensor
) -> tuple[Answers, ExplainedPrediction]:
    """The answers to explain, which by default are the top prediction, and the record of how they score."""
    given = bool(answers.answer)
    answers = answers if given else Answers([[int(logits.argmax())]], [])
    return answers, ExplainedPrediction(
        **vars(model.prediction(prompt, answers, logits)),
        answer_given=given,
        answer_ids=answers.answer,
        answer=[model.vocabulary.decode(option, after=prompt.ids) for option in answers.answer],
        contrast_ids=answers.contrast,
        contrast=[model.vocabulary.decode(option, after=prompt.ids) for option in answers.contrast],
    )


def name_options(options: Sequence[str]) -> str:
    """`" Mary"`, or `"44" to "99" (56 tokens)`."""
    if len(options) > 3:
        return f"{quoted(options[0])} to {quoted(options[-1])} ({len(options)} tokens)"
    return " or ".join(map(quoted, options))


def show_prediction(tokens: Sequence[str], prediction: ExplainedPrediction) -> list[Block]:
    cautions = (Note(caution, caution=True) for caution in prediction.cautions)
    return [Tokens(tokens), Note(describe_prediction(prediction)), *cautions]


def describe_prediction(prediction: ExplainedPrediction) -> str:
    top = zip(prediction.top_tokens[:3], prediction.top_probs, strict=False)
    text = "Predicts " + ", ".join(f"{quoted(token)} {percent(prob)}" for token, prob in top) + "."
    if prediction.answer_given:
        text += f" Answer {name_options(prediction.answer)}: {percent(prediction.answer_prob)}"
        text += f", rank {prediction.answer_rank}."
    else:
        text += " No answer was given, so the top prediction is explained."
    if prediction.contrast:
        text += f" Contrast {name_options(prediction.contrast)}: {percent(prediction.contrast_prob)}."
        text += f" Logit difference {number(prediction.logit_diff, '+.2f')}."
    return text


def show_each(
    prompts: Sequence[Mapping[str, Any]], predictions: Sequence[ExplainedPrediction], show: Callable[[int], list[Block]]
) -> list[Block]:
    """One prompt in full. Of several: a list, the first in full, and more of them folded away in the page."""
    if len(prompts) == 1:
        return show(0)
    return [list_predictions(prompts, predictions), *prompt_folds(prompts[:_LISTED_PROMPTS], show)]


def prompt_folds(prompts: Sequence[Mapping[str, Any]], show: Callable[[int], list[Block]]) -> list[Block]:
    """The first is open, and in the terminal."""
    return [Fold(f"Prompt {i}: {_ending(one)}", show(i), not i, i) for i, one in enumerate(prompts)]


def list_predictions(prompts: Sequence[Mapping[str, Any]], predictions: Sequence[ExplainedPrediction]) -> Table:
    rows = [
        {
            "": index,
            "prompt": _ending(prompt),
            "answer": name_options(p.answer),
            "probability": percent(p.answer_prob),
            "rank": p.answer_rank,
            "logit diff": number(p.logit_diff, "+.2f"),
        }
        for index, (prompt, p) in enumerate(zip(prompts[:_LISTED_PROMPTS], predictions, strict=False))
    ]
    ranks = [p.answer_rank for p in predictions if p.answer_given]
    caption = f"The answer is the top prediction for {ranks.count(1)} of {len(ranks)} prompts. " if ranks else ""
    if len(ranks) < len(prompts):
        caption += f"For the {len(prompts) - len(ranks)} with no answer, the top prediction is explained. "
    if len(prompts) > len(rows):
        caption += f"The first {len(rows)} of {len(prompts):,} are shown; `to_frame()`, --csv or --json gives all."
    return Table.of(rows, caption=caption.strip())


def _ending(prompt: Mapping[str, Any]) -> str:
    text = join_tokens(prompt["tokens"])
    return text if len(text) <= 40 else f"…{text[-39:]}"
