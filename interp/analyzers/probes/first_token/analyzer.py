"""`interp fit first-token`: is the outcome already in the state at the first thinking token?

The probe and the measure of separability are those of Ri, Panigrahi and Arora (arXiv 2606.25013).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from interp.analyzers.base.data import Data
from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.base.settings import checked
from interp.analyzers.probes.data.examples import Example, activations_of, choose_sites, column, visible
from interp.analyzers.probes.data.forms import FittedOnForm
from interp.analyzers.probes.data.labelling import Labelling
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.data.transcripts import Transcriber, has_reply
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation, Labels
from interp.analyzers.probes.first_token.view import (
    FirstTokenFindings,
    FirstTokenMetrics,
    FirstTokenProbeFindings,
    FirstTokenResult,
    KindScore,
    Separability,
    first_token_report,
)
from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.report import Block
from interp.stats import Floats, Ints, Ranking
from interp.stats.logistic import Logistic

_PERCENTS = range(0, 101, 10)
_BEFORE_THINKING = 4
"""Tokens to generate for a bare prompt: room for an opening tag in pieces, and one more."""


def separability(states: Floats, labels: Labels) -> Floats:
    """`|mu1 - mu0|^2 / (tr S1 + tr S0)` of z-scored `[example, ..., d]`, for each index in between."""
    spread = states.std(0)
    z = (states - states.mean(0)) / np.where(spread > 0, spread, np.inf)
    within = (z[labels].var(0) + z[~labels].var(0)).sum(-1)
    return np.square(z[labels].mean(0) - z[~labels].mean(0)).sum(-1) / np.where(within > 0, within, np.nan)


def best_threshold(scores: Floats, labels: Labels) -> float:
    """The lowest score called positive where TPR - FPR is greatest."""
    from sklearn.metrics import roc_curve

    false, true, thresholds = roc_curve(labels, scores)
    return float(thresholds[1:][np.argmax((true - false)[1:])])


class FittedFirstToken(FittedOnForm[FirstTokenProbeFindings]):
    """Tracing reads each prompt's first thinking token, which is generated if the prompt has no reply."""

    def run(self, model: Model, prompts: Sequence[Prompt]) -> FirstTokenResult:
        self.check(model)
        tokenized, reader = model.tokenize(prompts), Transcriber(model, self.settings["think_tags"], None, None)
        self._refuse_other_form(self.settings["chat"], self.settings["template"], tokenized)
        examples = [reader.given(prompt, index) for index, prompt in enumerate(tokenized)]
        if bare := [example for example in examples if not has_reply(example.spans)]:
            out = generate_in_steps(model, [example.tokenized() for example in bare], max_new_tokens=_BEFORE_THINKING)
            for example, (ids, _) in zip(bare, out, strict=True):
                examples[example.index] = reader.example([*example.ids, *ids], len(example.ids), "", example.index)
        firsts = [_thinking(example)[:1] for example in examples]
        states = activations_of(model, [self.found.site], examples, firsts).reduced(lambda own: own[0, 0].double())
        if states.shape[1:] != (weight := self.tensors["weight"]).shape:
            raise InterpError(f"This probe reads states of width {len(weight)}, not {states.shape[1]}.")
        scores = states @ weight + self.tensors["bias"]
        ids = [example.ids[first.start] for example, first in zip(examples, firsts, strict=True)]
        findings = FirstTokenFindings(
            probabilities=scores.sigmoid().tolist(),
            predicted=(scores >= self.found.threshold).tolist(),
            first_tokens=model.vocabulary.tokens(ids, alone=True),
            probe=self.describe(),
            metrics=self.found.metrics.brief(),
        )
        return FirstTokenResult.of(self, model, tokenized, findings)

    def findings(self) -> list[Block]:
        return first_token_report(self)


@checked
@dataclass(frozen=True, kw_only=True)
class FirstToken(Labelling):
    """Predicts a reply's `label` from the last layer's state at its first thinking token."""

    site: str | None = None
    """By default the last residual, or a store's last site."""
    components: PositiveInt = 100
    """Principal components that the state is reduced to."""
    inverse_penalty: PositiveFloat = 0.03
    """The C of scikit-learn's logistic regression."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """By default as a column `split` says, or else five."""
    within: str | None = None
    """A column of kinds of prompt, to report the AUROC within each."""
    permutations: PositiveInt = 3

    name: ClassVar[str] = "first-token"
    artifact_type: ClassVar[type] = FittedFirstToken
    result_type: ClassVar[type] = FirstTokenResult

    def fit(self, model: Model | None, data: Any) -> FittedFirstToken:
        data = Data.of(data)
        source = data.origin(model)
        if data.store is not None and data.store.pooled:
            raise InterpError("This store holds one vector for each text, and not its first thinking token's.")
        site = choose_sites(source, [self.site] if self.site else None, lambda depth: [depth - 1])[-1]
        examples, left_out = self.examples(model, data)
        partition, spans = Partition.of(examples, data.windows_of), list(map(_thinking, examples))
        kinds = None if self.within is None else np.array(list(map(str, column(examples, self.within, "within"))))
        folds = partition.folds(self.folds, self.seed, usual=5)
        cross_validation, labels = CrossValidation(partition, folds, self.seed), partition.labels
        along = activations_of(source, [site], examples, spans).reduced(
            lambda block: block[[round(percent * (len(block) - 1) / 100) for percent in _PERCENTS], 0]
        )
        first = along[:, 0].double().numpy()

        def predict(fitted: Ints, given: Labels, held: Ints) -> Floats:
            weight, bias = self._linear(first[fitted], given)
            return first[held] @ weight + bias

        scores = cross_validation.scores(predict)
        controls = {
            "first_token": cross_validation.of_text(
                [str(e.ids[span.start]) for e, span in zip(examples, spans, strict=True)]
            ),
            "tfidf": cross_validation.of_text(visible(model, examples, [span.start + 1 for span in spans])),
            "length": cross_validation.of_length([span.start for span in spans]),
            "permuted": cross_validation.permuted(predict, self.permutations),
        }
        fitted = cross_validation.fitted
        weight, bias = self._linear(first[fitted], labels[fitted])
        predicted, threshold = _thresholded(cross_validation, scores, first[fitted] @ weight + bias, labels[fitted])
        shuffles = cross_validation.shuffled_labels(self.permutations, np.arange(len(labels)))
        permuted = np.mean([separability(along.numpy(), shuffled) for shuffled in shuffles], axis=0)
        metrics = FirstTokenMetrics(
            **vars(cross_validation.board(scores, predicted, controls)),
            **vars(cross_validation.counted),
            left_out=left_out,
            within=[] if kinds is None else _within(cross_validation, scores, kinds),
            separability=Separability(list(_PERCENTS), separability(along.numpy(), labels).tolist(), permuted.tolist()),
        )
        tensors = {"weight": weight, "bias": torch.tensor(bias, dtype=torch.float64), **cross_validation.record(scores)}
        findings = FirstTokenProbeFindings(metrics, site, threshold)
        return FittedFirstToken.of(self, source, findings, sites=site, tensors=tensors, cautions=partition.cautions)

    def _linear(self, states: Floats, labels: Labels) -> tuple[Floats, float]:
        """Standardising, PCA and logistic regression, multiplied out into one affine form."""
        from sklearn.decomposition import PCA
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler().fit(states)
        pca = PCA(min(self.components, len(states) - 1, states.shape[1]), svd_solver="full")
        reduced = pca.fit_transform(scaler.transform(states))
        logistic = Logistic(C=self.inverse_penalty, class_weight="balanced", max_iter=1000).fit(reduced, labels)
        weight = logistic.coef_[0] @ pca.components_ / scaler.scale_
        return weight, float(logistic.intercept_[0] - scaler.mean_ @ weight)


def _thinking(example: Example) -> range:
    """The reasoning or, for a model that does not think first, the whole reply."""
    if not has_reply(example.spans):
        raise InterpError(
            f"{example.where} has no reply, so no first thinking token. Replies come from a column 'response', or are "
            "generated for a `label` function."
        )
    return example.spans.reasoning or example.spans.answer


def _thresholded(
    cross_validation: CrossValidation, scores: Floats, fitted: Floats, fitted_labels: Labels
) -> tuple[Labels, float]:
    """Each fold is called at the threshold of the other folds; a single test set, at that of the training set."""
    if len(cross_validation.folds) == 1:
        threshold = best_threshold(fitted, fitted_labels)
        return scores >= threshold, threshold
    labels = cross_validation.ranking.labels
    folds = np.repeat(np.arange(len(cross_validation.folds)), [len(held) for _, held in cross_validation.folds])
    thresholds = np.array(
        [best_threshold(scores[folds != i], labels[folds != i]) for i in range(len(cross_validation.folds))]
    )
    return scores >= thresholds[folds], best_threshold(scores, labels)


def _within(cross_validation: CrossValidation, scores: Floats, kinds: NDArray[np.str_]) -> list[KindScore]:
    kinds, groups = kinds[cross_validation.held], cross_validation.partition.groups[cross_validation.held]
    found = []
    for kind in np.unique(kinds):
        labels = cross_validation.ranking.labels[own := kinds == kind]
        ranking = (
            Ranking(labels, groups[own].tolist(), cross_validation.seed) if 0 < labels.sum() < len(labels) else None
        )
        found.append(KindScore(str(kind), int(own.sum()), ranking.auroc(scores[own]) if ranking else None))
    return found
