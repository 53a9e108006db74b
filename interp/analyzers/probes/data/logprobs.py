"""The model's log-probabilities of its own reasoning: a control that needs no probe."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.probes.data.examples import Example, unpacked
from interp.engine import Model, OneDNNMatmul, Tokenized, at_once, longest_first
from interp.errors import InterpError
from interp.progress import progress_bar


def mean_logprobs(model: Model | None, examples: Sequence[Example]) -> NDArray[np.float64] | None:
    """Over each example's reasoning: from the column `logprobs` if every row has it, or else from the model."""
    if all("logprobs" in example.reply.row for example in examples):
        by_token = [_given(example) for example in examples]
    elif model is None:
        return None
    else:
        by_token = reply_logprobs(model, [example.tokenized(example.before_answer) for example in examples])
    reasoning = [
        (e.spans.reasoning.start - len(e.spans.prompt), e.before_answer - len(e.spans.prompt)) for e in examples
    ]
    return np.array([np.mean(values[start:end]) for values, (start, end) in zip(by_token, reasoning, strict=True)])


def reply_logprobs(model: Model, prompts: Sequence[Tokenized]) -> list[list[float]]:
    """Of each of a prompt's `forced` tokens. Only the rows that predict them are unembedded."""
    found: dict[int, list[float]] = {}
    batches = longest_first(
        [one.forced for one in prompts], lambda n: at_once(max(n, 1) * model.vocabulary.logit_bytes)
    )

    def scored(marked: list[Tokenized]) -> list[list[float]]:
        logprobs = []
        for prompt, rows in zip(marked, model.capture(marked, "logits", at=["predicting"])["logits"], strict=True):
            ids = torch.tensor(prompt.ids[len(prompt) - prompt.forced :], dtype=torch.long, device=rows.device)
            logprobs.append(log_probabilities(rows[: len(ids)]).gather(1, ids[:, None])[:, 0].tolist())
        return logprobs

    with progress_bar(len(prompts), "log-probabilities", "text") as bar, OneDNNMatmul(model.device):
        for chunk in batches:
            found.update(zip(chunk, resumable_call(scored, [prompts[i].continued([]) for i in chunk]), strict=True))
            bar.update(len(chunk))
    return [found[index] for index in range(len(prompts))]


def _given(example: Example) -> list[float]:
    cell = example.reply.row["logprobs"]
    try:
        values = np.asarray(unpacked(cell), dtype=np.float64)
        if (
            values.ndim == 1
            and len(values) >= example.before_answer - len(example.spans.prompt)
            and np.isfinite(values).all()
        ):
            return values.tolist()
    except (TypeError, ValueError):
        pass
    raise InterpError(f"{example.where}: 'logprobs' lists one number for each token of the reply, not {cell!r:.40}.")
