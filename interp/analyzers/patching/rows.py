"""Turns pairs into the rows that are fed, and their outputs into one score for each pair."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.counterfactual.means import donor_of
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, log_probabilities
from interp.analyzers.counterfactual.pairs import Pair
from interp.engine import Model, Tokenized
from interp.errors import InterpError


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

    def score(self, output: Float[Tensor, "readout width"], is_residual: bool) -> Float[Tensor, "pair"]:
        """The first output to be scored must be the clean run's, which `kl` compares the others with."""
        if self._sequences or (self._scorer is None and self._metric == "kl"):
            output, is_residual = self._model.weights.unembedding().logits(output) if is_residual else output, False
        if self._sequences:
            return self._score_sequences(output)
        if self._scorer is None:
            self._scorer = MetricScorer(self._model, self._metric, [pair.answers for pair in self.pairs], output)
        return (self._scorer.of_residual(output) if is_residual else self._scorer.of_logits(output)).detach().cpu()

    def _score_sequences(self, logits: Float[Tensor, "readout vocab"]) -> Float[Tensor, "pair"]:
        flat = [option for options in self._options for option in options]
        tokens = [token for option in flat for token in option]
        picked = log_probabilities(logits)[range(len(tokens)), tokens].cpu().double()
        totals = torch.stack([part.sum() for part in picked.split([len(option) for option in flat])])
        scores = []
        for pair, own in zip(self.pairs, totals.split([len(options) for options in self._options]), strict=True):
            answer, contrast = own.tensor_split([len(pair.answers.answer)])
            scores.append(answer.exp().sum() if self._metric == "prob" else answer.mean() - contrast.mean())
        return torch.stack(scores)
