"""Turns pairs into the rows that are fed, and their outputs into one score for each pair."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.counterfactual.means import donor_of
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, log_probabilities
from interp.analyzers.counterfactual.pairs import Pair
from interp.engine import Model, Tokenized, Unembedding, at_once, pick
from interp.errors import InterpError

_MOST_RUNS = 64


class Rows:
    """One row for each pair or, when answers are sequences, for each of their alternatives (teacher forcing)."""

    def __init__(self, model: Model, pairs: Sequence[Pair], metric: Metric, sequences: bool) -> None:
        if sequences and metric not in ("logit_diff", "prob"):
            raise InterpError("An answer scored as a sequence needs the metric 'logit_diff' or 'prob'.")
        self._model, self.pairs, self._metric, self._sequences = model, pairs, metric, sequences
        self._options = [[*p.answers.answer, *p.answers.contrast] if sequences else [[0]] for p in pairs]
        self.owners = [pair for pair, options in zip(pairs, self._options, strict=True) for _ in options]
        """The pair behind each row."""
        self._scorer: MetricScorer | None = None

    def prompts(self, side: str, in_template: bool = False) -> list[Tokenized]:
        """The `clean` or the `corrupt` rows; `in_template`, with the clean prompt's spans."""
        options = (option for options in self._options for option in options)
        prompts = (donor_of(pair, side) if in_template else getattr(pair, side) for pair in self.owners)
        return [prompt.continued(option[:-1]) for prompt, option in zip(prompts, options, strict=True)]

    def score(self, outputs: Float[Tensor, "run readout width"], is_residual: bool) -> Iterator[Float[Tensor, "pair"]]:
        """Each run's scores, which may still be on the device. For `kl`, the clean run must be scored first."""
        if is_residual and (self._metric != "logit_diff" or self._sequences):
            outputs, is_residual = self._unembedding.logits(outputs), False
        if self._sequences:
            return iter(self._score_sequences(outputs))
        if self._scorer is None:
            self._scorer = MetricScorer(self._model, self._metric, [pair.answers for pair in self.pairs], outputs[0])
        score = self._scorer.of_residual if is_residual else self._scorer.of_logits
        return map(score, outputs) if callable(self._metric) else iter(score(outputs))

    @property
    def runs_at_once(self) -> int:
        """How many runs to score together. Their logits take one pass over the unembedding."""
        if self._metric == "logit_diff" and not self._sequences:
            return _MOST_RUNS
        readouts = sum(len(option) for options in self._options for option in options)
        return at_once(4 * readouts * self._model.vocabulary.logit_bytes, _MOST_RUNS)

    @cached_property
    def _unembedding(self) -> Unembedding:
        return self._model.weights.unembedding()

    def _score_sequences(self, logits: Float[Tensor, "run readout vocab"]) -> Float[Tensor, "run pair"]:
        flat = [option for options in self._options for option in options]
        tokens = torch.tensor([token for option in flat for token in option])
        picked = pick(log_probabilities(logits), slice(None), torch.arange(len(tokens)), tokens).cpu().double().T
        totals = torch.stack([part.sum(0) for part in picked.split([len(option) for option in flat])])
        scores = []
        for pair, own in zip(self.pairs, totals.split([len(options) for options in self._options]), strict=True):
            answer, contrast = own.tensor_split([len(pair.answers.answer)])
            scores.append(answer.exp().sum(0) if self._metric == "prob" else answer.mean(0) - contrast.mean(0))
        return torch.stack(scores, dim=1)
