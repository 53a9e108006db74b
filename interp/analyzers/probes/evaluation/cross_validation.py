"""Scores a probe and its controls: predictors that never see the model's state, and permuted labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.analyzers.probes.data.partition import Fold, Indexes, Partition
from interp.analyzers.probes.evaluation.trajectory_features import stretched
from interp.stats import Ranking, class_codes, percentile_interval, resampled_means

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]
Predict = Callable[[Indexes, Labels, Indexes], ArrayLike]
"""Fits on the first examples with these labels, and scores the others."""
_POINTS = 21


@dataclass(frozen=True)
class CrossValidation:
    """Scores any predictor on the held-out examples of the same folds, so that all its figures are paired."""

    partition: Partition
    folds: Sequence[Fold]
    seed: int

    @cached_property
    def held(self) -> Indexes:
        return np.concatenate([held for _, held in self.folds])

    @cached_property
    def fitted(self) -> Indexes:
        """What the predictor that is kept is fitted on: everything, after cross-validation."""
        return np.unique(np.concatenate([fitted for fitted, _ in self.folds]))

    @property
    def counted(self) -> dict[str, Any]:
        return self.partition.counted(train=self.fitted, test=self.held) | {"folds": len(self.folds)}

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

    def shuffled_labels(self, count: int, *parts: Indexes) -> Iterator[Labels]:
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

        from interp.stats.logistic import Logistic

        def predict(fitted: Indexes, labels: Labels, held: Indexes) -> ArrayLike:
            if not any(texts[index].strip() for index in fitted):
                return np.zeros(len(held))
            words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
            pipeline = make_pipeline(words, Logistic(class_weight="balanced", max_iter=1000))
            return pipeline.fit([texts[i] for i in fitted], labels).decision_function([texts[i] for i in held])

        return self.scores(predict)

    def board(self, scores: ArrayLike, predicted: ArrayLike, controls: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """The figures of a predictor, and of each control with the predictor's `gain` over it."""
        ranking = self.ranking
        return {
            "auroc": ranking.auroc(scores),
            "average_precision": ranking.average_precision(scores),
            "f1": ranking.f1(predicted),
            "balanced_accuracy": ranking.balanced_accuracy(predicted),
            "controls": {
                name: {"auroc": ranking.auroc(control), "gain": ranking.gain(scores, control)}
                for name, control in controls.items()
            },
        }

    def record(self, scores: ArrayLike) -> dict[str, Any]:
        """The held-out scores, for figures of the user's own."""
        partition, rows = self.partition, [self.partition.examples[index].index for index in self.held]
        held = {"rows": rows, "labels": partition.labels[self.held], "groups": partition.groups[self.held]}
        return {f"test.{name}": value for name, value in {**held, "scores": scores}.items()}


def logistic(features: Floats) -> Predict:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from interp.stats.logistic import Logistic

    def predict(fitted: Indexes, labels: Labels, held: Indexes) -> ArrayLike:
        pipeline = make_pipeline(StandardScaler(), Logistic(class_weight="balanced", max_iter=1000))
        return pipeline.fit(features[fitted], labels).decision_function(features[held])

    return predict


def bands(series: Sequence[ArrayLike], labels: Labels, groups: Indexes, seed: int) -> dict[str, dict[str, Floats]]:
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
        found[name] = {"mean": curves[held].mean(0), "low": band.low, "high": band.high}
    return found
