"""A prompt's prediction as analyzers record and show it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from interp.engine import Answers, Model, Tokenized
from interp.report import Block, Fold, Note, Table, Tokens, join_tokens, number, percent, quoted

_LISTED_PROMPTS = 24


def record_prediction(
    model: Model, prompt: Tokenized, answers: Answers, logits: Tensor
) -> tuple[Answers, dict[str, Any]]:
    """What to explain, which without an answer is the top prediction, and the record of how it scores."""
    given = bool(answers.answer)
    answers = answers if given else Answers([[int(logits.argmax())]], [])
    record = vars(model.prediction(prompt, answers, logits)) | {"answer_given": given}
    for role, options in (("answer", answers.answer), ("contrast", answers.contrast)):
        record[f"{role}_ids"] = options
        record[role] = [model.vocabulary.decode(option, after=prompt.ids) for option in options]
    return answers, record


def name_options(options: Sequence[str]) -> str:
    """`" Mary"`, or `"44" to "99" (56 tokens)`."""
    if len(options) > 3:
        return f"{quoted(options[0])} to {quoted(options[-1])} ({len(options)} tokens)"
    return " or ".join(map(quoted, options))


def show_prediction(tokens: Sequence[str], prediction: Mapping[str, Any]) -> list[Block]:
    top = zip(prediction["top_tokens"][:3], prediction["top_probs"], strict=False)
    text = "Predicts " + ", ".join(f"{quoted(token)} {percent(prob)}" for token, prob in top) + "."
    if prediction["answer_given"]:
        text += f" Answer {name_options(prediction['answer'])}: {percent(prediction['answer_prob'])}"
        text += f", rank {prediction['answer_rank']}."
    else:
        text += " No answer was given, so the top prediction is explained."
    if prediction["contrast"]:
        text += f" Contrast {name_options(prediction['contrast'])}: {percent(prediction['contrast_prob'])}."
        text += f" Logit difference {number(prediction['logit_diff'], '+.2f')}."
    return [Tokens(tokens), Note(text), *(Note(caution, caution=True) for caution in prediction["cautions"])]


def show_each(
    prompts: Sequence[Mapping[str, Any]], predictions: Sequence[Mapping[str, Any]], show: Callable[[int], list[Block]]
) -> list[Block]:
    """One prompt in full. Of several: a list, the first in full, and more of them folded away in the page."""
    if len(prompts) == 1:
        return show(0)
    folded = [Fold(f"Prompt {i}: {_ending(prompts[i])}", show(i)) for i in range(1, min(len(prompts), _LISTED_PROMPTS))]
    return [list_predictions(prompts, predictions), Note("Prompt 0:"), *show(0), *folded]


def list_predictions(prompts: Sequence[Mapping[str, Any]], predictions: Sequence[Mapping[str, Any]]) -> Table:
    titles = [_ending(prompt) for prompt in prompts]
    rows = [
        [
            str(i),
            title,
            name_options(p["answer"]),
            percent(p["answer_prob"]),
            str(p["answer_rank"]),
            number(p["logit_diff"], "+.2f"),
        ]
        for i, (title, p) in enumerate(zip(titles[:_LISTED_PROMPTS], predictions, strict=False))
    ]
    ranks = [p["answer_rank"] for p in predictions if p["answer_given"]]
    caption = f"The answer is the top prediction for {ranks.count(1)} of {len(ranks)} prompts. " if ranks else ""
    if len(ranks) < len(prompts):
        caption += f"For the {len(prompts) - len(ranks)} with no answer, the top prediction is explained. "
    caption += "The JSON holds them all."
    return Table(["", "prompt", "answer", "probability", "rank", "logit diff"], rows, caption=caption)


def _ending(prompt: Mapping[str, Any]) -> str:
    text = join_tokens(prompt["tokens"])
    return text if len(text) <= 40 else f"…{text[-39:]}"
