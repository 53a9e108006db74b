"""Scores trajectories, whole or cut short, with one classifier on one set of folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.probes.data.examples import visible
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation, Labels, Predict
from interp.analyzers.probes.evaluation.trajectory_features import GROUPS, TrajectoryFeatures
from interp.engine import Model
from interp.stats import Estimate, Floats, Ints, Ranking
from interp.store import Omittable

Pairs = Sequence[tuple[Floats, Floats]]


@dataclass(frozen=True, kw_only=True)
class CutScores:
    """AUROCs with the reasoning cut after some `tokens`, or after a `percent` of it."""

    tokens: Omittable[int] = None
    still_reasoning: Omittable[float] = None
    percent: Omittable[int] = None
    trajectory: Estimate
    static: Estimate
    gain: Estimate
    length: Estimate
    tfidf: Estimate


@dataclass(frozen=True)
class SubsetScore:
    """The AUROC with only these groups of features."""

    groups: Sequence[str]
    auroc: Estimate


@dataclass(frozen=True)
class TrajectoryStudy:
    """Cross-validates one classifier on features of trajectories."""

    cross_validation: CrossValidation
    features: TrajectoryFeatures
    fit: Callable[[Floats, Labels], Any]
    """Returns a scikit-learn classifier."""

    def predictor(self, features: Floats) -> Predict:
        def predicted(known: Floats, labels: Labels, held: Floats) -> Floats:
            return self.fit(known, labels).predict_proba(held)[:, 1]

        return lambda fitted, labels, held: resumable_call(predicted, features[fitted], labels, features[held])

    def of(self, features: Floats) -> Floats:
        return self.cross_validation.scores(self.predictor(features))

    def of_pairs(self, pairs: Pairs) -> Floats:
        return self.of(self.features.transform(pairs))

    def oriented(self, given: Sequence[float] | Floats) -> Floats:
        """One number for each example, turned round in a fold whose training examples it ranks backwards. Otherwise
        a probe for the opposite class would make any classifier look like a gain."""
        values = np.asarray(given)
        turned = 2 * np.median(values) - values  # about one point in all folds, since their scores are pooled

        def predict(fitted: Ints, labels: Labels, held: Ints) -> Floats:
            return (values if Ranking(labels, draws=0).auroc(values[fitted]).value >= 0.5 else turned)[held]

        return self.cross_validation.scores(predict)

    def early_warning(
        self, model: Model | None, pairs: Pairs, cuts: Sequence[int], percentages: Sequence[int]
    ) -> tuple[list[CutScores], list[CutScores]]:
        """The scores after so many tokens of reasoning, and after such shares of it."""
        lengths = np.array([len(c) for _, c in pairs])
        by_tokens = [
            replace(self._cut(model, pairs, np.minimum(lengths, cut)), tokens=cut, still_reasoning=going)
            for cut in sorted(set(cuts))
            if (going := (lengths > cut).mean()) >= 0.1
        ]
        by_share = [
            replace(self._cut(model, pairs, np.maximum(lengths * share // 100, 1)), percent=share)
            for share in sorted(set(percentages))
        ]
        return by_tokens, by_share

    def subsets(self, pairs: Pairs) -> list[SubsetScore]:
        groups = self.features.features or list(GROUPS)
        by_group = {group: TrajectoryFeatures([group], self.features.resample).transform(pairs) for group in groups}
        return [
            SubsetScore(chosen, self.cross_validation.ranking.auroc(self.of(np.hstack([by_group[g] for g in chosen]))))
            for size in range(1, len(groups) + 1)
            for chosen in combinations(groups, size)
        ]

    def _cut(self, model: Model | None, pairs: Pairs, kept: Ints) -> CutScores:
        examples, ranking = self.cross_validation.partition.examples, self.cross_validation.ranking
        cut = [(q, c[:count]) for (q, c), count in zip(pairs, kept, strict=True)]
        scores, static = self.of_pairs(cut), self.oriented([c[-1] for _, c in cut])
        ends = [example.spans.reasoning.start + count for example, count in zip(examples, kept, strict=True)]
        return CutScores(
            trajectory=ranking.auroc(scores),
            static=ranking.auroc(static),
            gain=ranking.gain(scores, static),
            length=ranking.auroc(self.cross_validation.of_length([[len(q), len(c)] for q, c in cut])),
            tfidf=ranking.auroc(self.cross_validation.of_text(visible(model, examples, ends))),
        )
