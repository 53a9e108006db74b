"""Scores a probe and its controls: predictors that never see the model's state, and permuted labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.analyzers.probes.data.partition import HeldOutFold, Partition, SplitSizes
from interp.analyzers.probes.evaluation.trajectory_features import stretched
from interp.stats import Estimate, Floats, Ints, Ranking, class_codes, percentile_interval, resampled_means
from interp.stats.logistic import Logistic, standardised
from interp.store import Omittable

Labels = NDArray[np.bool_]
Predict = Callable[[Ints, Labels, Ints], ArrayLike]
"""Fits on the first examples with these labels, and scores the others."""
_POINTS = 21


@dataclass(frozen=True)
class ControlScore:
    """A control's AUROC, and the predictor's paired gain over it."""

    auroc: Estimate
    gain: Estimate


@dataclass(frozen=True, kw_only=True)
class Scoreboard:
    """A predictor's held-out figures, beside its controls."""

    auroc: Estimate
    average_precision: Omittable[Estimate] = None
    f1: Omittable[Estimate] = None
    balanced_accuracy: Omittable[Estimate] = None
    controls: dict[str, ControlScore]

    def brief(self) -> "Scoreboard":
        """What the results of a fitted predictor repeat."""
        return Scoreboard(auroc=self.auroc, controls=self.controls)


@dataclass(frozen=True, kw_only=True)
class HeldOutMetrics(SplitSizes, Scoreboard):
    """A scoreboard, with the examples that it is of."""

    left_out: Omittable[int] = None
    """By the label function."""
    no_reasoning: Omittable[int] = None


@dataclass(frozen=True)
class Band:
    """A mean trajectory over relative time, with its 95% band."""

    mean: list[float]
    low: list[float]
    high: list[float]


@dataclass(frozen=True)
class CrossValidation:
    """Scores any predictor on the held-out examples of the same folds, so that all its figures are paired."""

    partition: Partition
    folds: Sequence[HeldOutFold]
    seed: int

    @cached_property
    def held(self) -> Ints:
        return np.concatenate([held for _, held in self.folds])

    @cached_property
    def fitted(self) -> Ints:
        """What the predictor that is kept is fitted on: everything, after cross-validation."""
        return np.unique(np.concatenate([fitted for fitted, _ in self.folds]))

    @property
    def counted(self) -> SplitSizes:
        return replace(self.partition.counted(train=self.fitted, test=self.held), folds=len(self.folds))

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.partition.labels[self.held], self.partition.groups[self.held].tolist(), self.seed)

    def scores(self, predict: Predict, permutation: int | None = None) -> Floats:
        """In the order of `held`. With a `permutation`, the labels fitted on are shuffled, and the scored ones not."""
        found = []
        for fitted, held in self.folds:
            labels = self.partition.labels[fitted]
            if permutation is not None:
                labels = np.random.default_rng([self.seed, permutation]).permutation(labels)
            found.append(np.asarray(predict(fitted, labels, held), dtype=np.float64))
        return np.concatenate(found)

    def permuted(self, predict: Predict, count: int) -> Floats:
        return np.stack([self.scores(predict, permutation) for permutation in range(count)])

    def shuffled_labels(self, count: int, *parts: Ints) -> Iterator[Labels]:
        """All the labels, permuted within each of these parts."""
        for permutation in range(count):
            random, labels = np.random.default_rng([self.seed, permutation]), self.partition.labels.copy()
            for part in parts:
                labels[part] = random.permutation(labels[part])
            yield labels

    def of_length(self, lengths: ArrayLike) -> Floats:
        """A parabola in each log length, so that a class of middling lengths is found too."""
        logs = np.log1p(np.asarray(lengths, dtype=np.float64).reshape(len(self.partition.labels), -1))
        logs -= logs.mean(0)
        return self.scores(logistic(np.hstack([logs, logs**2])))

    def of_text(self, texts: Sequence[str]) -> Floats:
        """TF-IDF of words and pairs of words, with logistic regression."""
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline

        def predict(fitted: Ints, labels: Labels, held: Ints) -> ArrayLike:
            if not any(texts[index].strip() for index in fitted):
                return np.zeros(len(held))
            words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
            pipeline = make_pipeline(words, Logistic(class_weight="balanced", max_iter=1000))
            return pipeline.fit([texts[i] for i in fitted], labels).decision_function([texts[i] for i in held])

        return self.scores(predict)

    def board(self, scores: ArrayLike, predicted: ArrayLike, controls: Mapping[str, ArrayLike]) -> Scoreboard:
        ranking = self.ranking
        return Scoreboard(
            auroc=ranking.auroc(scores),
            average_precision=ranking.average_precision(scores),
            f1=ranking.f1(predicted),
            balanced_accuracy=ranking.balanced_accuracy(predicted),
            controls={
                name: ControlScore(ranking.auroc(own), ranking.gain(scores, own)) for name, own in controls.items()
            },
        )

    def record(self, scores: ArrayLike) -> dict[str, Any]:
        """The held-out scores, for figures of the user's own."""
        partition, rows = self.partition, [self.partition.examples[index].index for index in self.held]
        held = {"rows": rows, "labels": partition.labels[self.held], "groups": partition.groups[self.held]}
        return {f"test.{name}": value for name, value in {**held, "scores": scores}.items()}


def logistic(features: Floats) -> Predict:
    def predict(fitted: Ints, labels: Labels, held: Ints) -> ArrayLike:
        pipeline = standardised(Logistic(class_weight="balanced", max_iter=1000))
        return pipeline.fit(features[fitted], labels).decision_function(features[held])

    return predict


def bands(series: Sequence[ArrayLike], labels: Labels, groups: Ints, seed: int) -> dict[str, Band]:
    """For each class, the mean trajectory over relative time, with a 95% band from resampling its groups."""
    found = {}
    curves = np.stack([stretched(one, _POINTS) for one in series])
    for name, held in (("positive", labels), ("negative", ~labels)):
        if not held.any():
            continue
        codes = class_codes(groups[held].tolist())
        sums = np.zeros((codes.max() + 1, _POINTS + 1))
        np.add.at(sums, codes, np.c_[curves[held], np.ones(len(codes))])
        drawn = resampled_means(sums, seed)
        band = percentile_interval(drawn[:, :-1] / drawn[:, -1:])
        found[name] = Band(curves[held].mean(0).tolist(), band.low.tolist(), band.high.tolist())
    return found
