"""Turns pairs into the rows that are fed, and their outputs into one score for each pair."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.counterfactual.means import donor_of
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, SequenceScorer
from interp.analyzers.counterfactual.pairs import Pair
from interp.engine import Model, Tokenized, Unembedding, at_once

_MOST_RUNS = 64


class Rows:
    """One row for each pair or, when answers are sequences, for each of their alternatives (teacher forcing)."""

    def __init__(self, model: Model, pairs: Sequence[Pair], metric: Metric, sequences: bool) -> None:
        self._model, self.pairs, self._metric, self._sequences = model, pairs, metric, sequences
        weighted = [SequenceScorer.options_of(p.answers, metric) if sequences else [([0], 1.0)] for p in pairs]
        self._options = [[ids for ids, _ in own] for own in weighted]
        self._by_row = SequenceScorer(model, metric, [one for own in weighted for one in own]) if sequences else None
        self.columns = torch.tensor([column for column, own in enumerate(weighted) for _ in own])
        """For each row, its pair's place among these."""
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
        if self._by_row is not None:
            scores = self._by_row.of_logits(outputs)
            return iter(scores.new_zeros(len(scores), len(self.pairs)).index_add(1, self.columns, scores))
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
