"""The metrics that score a patched run: logit difference, probability, KL and others."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine import Answers, Model, Unembedding, capped, pick, upcast, upload, widest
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
    """Scores each prompt's last position, differentiably. `clean_logits` are needed only for `kl`.

    Scores are float64, and stay on the device. For a named metric, runs may be stacked along a first axis.
    """

    def __init__(
        self,
        model: Model,
        metric: Metric,
        answers: Sequence[Answers],
        clean_logits: Float[Tensor, "prompt vocab"] | None = None,
    ) -> None:
        self._model, self._metric, self._answers = model, metric, list(answers)
        self._clean = (
            widest(clean_logits.detach()).log_softmax(-1) if metric == "kl" and clean_logits is not None else None
        )

    def of_logits(self, logits: Float[Tensor, "*run prompt vocab"]) -> Float[Tensor, "*run prompt"]:
        if callable(self._metric):
            return widest(self._by_function(self._metric, logits))
        if self._metric == "kl":
            assert self._clean is not None
            ours = widest(logits).log_softmax(-1)
            return torch.nn.functional.kl_div(ours, self._clean.expand_as(ours), reduction="none", log_target=True).sum(
                -1
            )
        ids, weights = self._tokens
        values = widest(logits).softmax(-1) if self._metric == "prob" else logits
        own = widest(values.gather(-1, upload(ids, values.device).expand(*values.shape[:-1], -1)))
        return (own * upload(weights, own.device)).sum(-1)

    def of_residual(self, residual: Float[Tensor, "*run prompt d_model"]) -> Float[Tensor, "*run prompt"]:
        """The same from the last block's output. A logit difference then needs only its own tokens' logits."""
        unembedding = self._unembedding
        if self._metric != "logit_diff":
            return self.of_logits(unembedding.logits(residual))
        columns, biases = self._columns
        normalised = widest(unembedding.norm.normalise(residual))
        logits = capped(torch.einsum("...pd,dpt->...pt", normalised, columns) + biases, unembedding.cap)
        return (logits * upload(self._tokens[1], logits.device)).sum(-1)

    def _by_function(self, metric: Callable[..., Tensor], logits: Tensor) -> Tensor:
        try:
            inspect.signature(metric).bind(logits, self._answers)
        except TypeError:
            raise InterpError("A metric takes two arguments: logits [prompt, vocab], and their answers.") from None
        values = metric(logits, self._answers)
        if not isinstance(values, Tensor) or values.shape != (len(logits),):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InterpError(f"A metric returns one number for each prompt, shape [{len(logits)}], not {got}.")
        return values

    @cached_property
    def _unembedding(self) -> Unembedding:
        return self._model.weights.unembedding()

    @cached_property
    def _tokens(self) -> tuple[Int[Tensor, "prompt token"], Float[Tensor, "prompt token"]]:
        """Each prompt's tokens, and their weights in its metric. A short row repeats its first, with no weight."""
        rows = []
        for given in self._answers:
            answer, contrast = given.answer_ids, given.contrast_ids
            if self._metric == "prob":
                rows.append([(token, 1.0) for token in answer])
            else:
                rows.append(
                    [(token, 1 / len(answer)) for token in answer] + [(token, -1 / len(contrast)) for token in contrast]
                )
        width = max(map(len, rows))
        table = torch.tensor([row + [(row[0][0], 0.0)] * (width - len(row)) for row in rows], dtype=torch.float64)
        return table[..., 0].long(), table[..., 1]

    @cached_property
    def _columns(self) -> tuple[Float[Tensor, "d_model prompt token"], Float[Tensor, "prompt token"]]:
        ids = self._tokens[0]
        folded = self._unembedding.folded(ids.flatten())
        return widest(folded.weight).unflatten(1, ids.shape), widest(folded.bias).view(ids.shape)


class SequenceScorer:
    """Scores answers of several tokens. Each alternative of an answer or a contrast is one teacher-forced row, and a
    prompt's metric is the sum over its rows."""

    def __init__(self, model: Model, metric: Metric, options: Sequence[tuple[list[int], float]]) -> None:
        """`options` come from `options_of`."""
        self._model, self._metric = model, metric
        self._tokens = torch.tensor([token for ids, _ in options for token in ids])
        rows = torch.tensor([row for row, (ids, _) in enumerate(options) for _ in ids])
        self._rows = (rows[:, None] == torch.arange(len(options))).double()
        self._weights = torch.tensor([weight for _, weight in options], dtype=torch.float64)

    @staticmethod
    def options_of(answers: Answers, metric: Metric) -> list[tuple[list[int], float]]:
        """Each alternative's tokens, with its weight in the metric."""
        if metric not in ("logit_diff", "prob"):
            raise InterpError("An answer scored as a sequence needs the metric 'logit_diff' or 'prob'.")
        ours, theirs = (1.0, 0.0) if metric == "prob" else (1 / len(answers.answer), -1 / len(answers.contrast))
        return [*((ids, ours) for ids in answers.answer), *((ids, theirs) for ids in answers.contrast)]

    def of_logits(self, logits: Float[Tensor, "*run readout vocab"]) -> Float[Tensor, "*run row"]:
        by_readout = log_probabilities(logits).movedim((-2, -1), (0, 1))
        picked = pick(by_readout, torch.arange(len(self._tokens)), self._tokens).movedim(0, -1)
        totals = picked.cpu().double() @ self._rows
        return self._weights * (totals.exp() if self._metric == "prob" else totals)

    def of_residual(self, residual: Float[Tensor, "*run readout d_model"]) -> Float[Tensor, "*run row"]:
        return self.of_logits(self._unembedding.logits(residual))

    @cached_property
    def _unembedding(self) -> Unembedding:
        return self._model.weights.unembedding()
