"""The metrics that score a patched run: logit difference, probability, KL and others."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import Answers, Model, upcast
from interp.errors import InterpError

Metric = Literal["logit_diff", "prob", "kl"] | Callable[..., Tensor]
"""A name, or a function `(logits [prompt, vocab], answers: list[Answers]) -> [prompt]`."""


def fields_needed(metric: Metric) -> tuple[str, ...]:
    """The fields that each prompt must have for this metric."""
    return ("answer", "contrast") if metric == "logit_diff" else ("answer",) if metric == "prob" else ()


def metric_label(metric: object) -> str:
    names = {"logit_diff": "logit difference", "prob": "answer probability", "kl": "KL from the clean output"}
    return names.get(str(metric), "metric")


def gap_is_negligible(clean: float, corrupt: float, metric: Metric) -> bool:
    """Whether `clean - corrupt` is too near zero to divide by: float32 logits are good to about 1e-4."""
    floor = {"logit_diff": 1e-2, "kl": 1e-4}.get(metric, 1e-12) if isinstance(metric, str) else 1e-12
    return abs(clean - corrupt) < max(floor, 1e-3 * max(abs(clean), abs(corrupt)))


def log_probabilities(logits: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
    """`log_softmax` in float32 or wider, whatever the size of the vocabulary.

    Its own running sum loses the small terms, by 4e-4 nats among 262,000 tokens. `sum` adds in a tree, and does not.
    """
    rough = upcast(logits).log_softmax(-1)
    return rough - rough.detach().exp().sum(-1, keepdim=True).log()


class MetricScorer:
    """Scores each prompt's last position, differentiably. `clean_logits` are needed only for `kl`."""

    def __init__(
        self,
        model: Model,
        metric: Metric,
        answers: Sequence[Answers],
        clean_logits: Float[Tensor, "prompt vocab"] | None = None,
    ) -> None:
        self._model, self._metric, self._answers = model, metric, list(answers)
        self._clean = (
            clean_logits.detach().cpu().double().log_softmax(-1)
            if metric == "kl" and clean_logits is not None
            else None
        )

    def of_logits(self, logits: Float[Tensor, "prompt vocab"]) -> Float[Tensor, "prompt"]:
        if callable(self._metric):
            try:
                inspect.signature(self._metric).bind(logits, self._answers)
            except TypeError:
                raise InterpError("A metric takes two arguments: logits [prompt, vocab], and their answers.") from None
            values = self._metric(logits, self._answers)
            if not isinstance(values, Tensor) or values.shape != (len(logits),):
                got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise InterpError(f"A metric returns one number for each prompt, shape [{len(logits)}], not {got}.")
            return values.cpu().double()
        logits = logits.cpu().double()
        rows = list(zip(logits, self._answers, strict=True))
        if self._metric == "logit_diff":
            return torch.stack([row[given.answer_ids].mean() - row[given.contrast_ids].mean() for row, given in rows])
        if self._metric == "prob":
            return torch.stack([row.softmax(0)[given.answer_ids].sum() for row, given in rows])
        assert self._clean is not None
        return torch.nn.functional.kl_div(logits.log_softmax(-1), self._clean, reduction="none", log_target=True).sum(
            -1
        )

    def of_residual(self, residual: Float[Tensor, "prompt d_model"]) -> Float[Tensor, "prompt"]:
        """The same from the last block's output. A logit difference then needs no unembedding."""
        unembedding = self._model.weights.unembedding()
        if self._metric != "logit_diff":
            return self.of_logits(unembedding.logits(residual))
        if unembedding.cap is not None:  # the logits are then not linear in the residual
            sides = [
                [unembedding.logits(row, ids).mean() for ids in (given.answer_ids, given.contrast_ids)]
                for row, given in zip(residual, self._answers, strict=True)
            ]
            return torch.stack([answer - contrast for answer, contrast in sides]).cpu().double()
        directions, biases = self._readouts
        return (unembedding.norm.normalise(residual).cpu().double() * directions).sum(-1) + biases

    @cached_property
    def _readouts(self) -> tuple[Float[Tensor, "prompt d_model"], Float[Tensor, "prompt"]]:
        unembedding = self._model.weights.unembedding()
        weights = [given.readout(unembedding.vocab_size) for given in self._answers]
        directions, biases = (torch.stack([*map(read, weights)]) for read in (unembedding.direction, unembedding.bias))
        return directions.cpu().double(), biases.cpu().double()
