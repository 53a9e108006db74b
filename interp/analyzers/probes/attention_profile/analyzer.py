"""`attention-profile`: traces prompts into profile vectors, or fits a probe on those of labelled prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.settings import Names, checked, listed
from interp.analyzers.probes.attention_profile.profiles import (
    cluster_layers,
    compiled,
    feature_names,
    layer_profiles,
    profile_vectors,
    role_masks,
    role_of,
)
from interp.analyzers.probes.attention_profile.view import (
    ProfileFindings,
    ProfileMetrics,
    ProfileProbeFindings,
    ProfileResult,
    profile_report,
)
from interp.analyzers.probes.data.examples import Example, column, unpacked, visible
from interp.analyzers.probes.data.forms import FittedOnForm
from interp.analyzers.probes.data.labelling import Label, Labelling
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation, Labels, Predict, logistic
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError, located
from interp.report import Block
from interp.stats import Floats, Ints, split_groups
from interp.stats.logistic import Logistic, raw_weights, standardised

_STRENGTHS = (0.01, 0.1, 1.0, 10.0, 100.0)
_INNER_FOLDS = 3


class FittedProfile(FittedOnForm[ProfileProbeFindings]):
    """Tracing gives each prompt's vector, with the fitted clusters and roles, and the logistic probe's probability."""

    def run(self, model: Model, prompts: Sequence[Prompt]) -> ProfileResult:
        self.check(model)
        tokenized, settings = model.tokenize(prompts), self.settings
        self._refuse_other_form(settings["chat"], None, tokenized)
        analyzer = AttentionProfile(steps=settings["steps"], clusters=self["clusters"], rules=settings["rules"])
        found = analyzer.profiled(model, tokenized, self.found.roles)
        probabilities = (torch.from_numpy(found.vectors) @ self.tensors["weight"] + self.tensors["bias"]).sigmoid()
        found = replace(found, probabilities=probabilities.tolist(), metrics=self.found.metrics.brief())
        return ProfileResult.of(self, model, tokenized, found)

    def findings(self) -> list[Block]:
        return profile_report(self.found)


@checked
@dataclass(frozen=True, kw_only=True)
class AttentionProfile:
    """Where decoding attends in the prompt, by cluster of layers, phase and role of token; and a probe on that."""

    steps: Annotated[int, Field(ge=3)] = 50
    """How many tokens are decoded."""
    clusters: PositiveInt | tuple[tuple[int, ...], ...] = 4
    """How many clusters of layers to find on the prompts, or the clusters themselves."""
    rules: dict[str, str] = field(default_factory=dict)
    """More roles, each by a regular expression. Spans give roles too, and two rules are built in."""
    positive: tuple[Label, ...] | Label | None = None
    """This and the rest are for fitting."""
    chat: bool = False
    """Make each text a user's turn."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """By default as a column `split` says, or else five."""
    against: Names = ()
    """More columns to compare clusters of the vectors with."""
    permutations: PositiveInt = 3
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "attention-profile"
    artifact_type: ClassVar[type] = FittedProfile
    result_type: ClassVar[type] = ProfileResult

    def __post_init__(self) -> None:
        compiled(self.rules)

    def run(self, model: Model, prompts: Sequence[Prompt]) -> ProfileResult:
        if self.chat:
            raise InterpError("`chat` is for fitting. To trace chats, give messages, or use --chat.")
        tokenized = model.tokenize(prompts)
        return ProfileResult.of(self, model, tokenized, self.profiled(model, tokenized))

    def fit(self, model: Model | None, data: Any) -> FittedProfile:
        model, data = require_model(model, "to decode from each prompt"), Data.of(data)
        if data.store is not None:
            raise InterpError("An attention profile comes from decoding, so give it the texts rather than a store.")
        labelling = Labelling(positive=self.positive, chat=self.chat)
        examples, _ = labelling.examples(model, data)
        partition, columns = Partition.of(examples), self._columns(examples)
        folds = partition.folds(self.folds, self.seed, usual=5)
        cross_validation, labels = CrossValidation(partition, folds, self.seed), partition.labels
        found = self.profiled(model, [_with_roles(model, labelling, example) for example in examples])
        vectors, lengths = found.vectors, np.array([len(example.ids) for example in examples])

        sparse, kernel = (self._predictor(vectors, partition.groups, kind) for kind in ("logistic", "svc"))
        scores = cross_validation.scores(sparse)
        controls = {
            "length": cross_validation.of_length(lengths),
            "counts": cross_validation.scores(logistic(np.c_[lengths, 1 / lengths, found.counts, found.present])),
            "tfidf": cross_validation.of_text(visible(model, examples)),
            "permuted": cross_validation.permuted(sparse, self.permutations),
        }
        fitted = cross_validation.fitted
        weight, bias = raw_weights(
            self._searched("logistic", vectors[fitted], labels[fitted], partition.groups[fitted])
        )
        spread = np.where(vectors.std(0) > 0, vectors.std(0), np.inf)
        metrics = ProfileMetrics(
            **vars(cross_validation.board(scores, scores > 0, controls)),
            **vars(cross_validation.counted),
            svc=cross_validation.ranking.auroc(cross_validation.scores(kernel)),
            difference=(vectors[labels].mean(0) - vectors[~labels].mean(0)) / spread,
            adjusted_rand={name: _agreement(vectors / spread, values) for name, values in columns.items()},
        )
        findings = ProfileProbeFindings(
            clusters=found.clusters, roles=found.roles, features=found.features, metrics=metrics
        )
        tensors = {"weight": weight, "bias": bias, "vectors": np.float32(vectors), **cross_validation.record(scores)}
        return FittedProfile.of(self, model, findings, tensors=tensors, cautions=partition.cautions)

    def profiled(
        self, model: Model, prompts: Sequence[Tokenized], roles: Sequence[str] | None = None
    ) -> ProfileFindings:
        named = sorted({role_of(name) for prompt in prompts for name in prompt.spans})
        roles = roles or list(dict.fromkeys([*named, *compiled(self.rules)]))
        masks = [role_masks(model, prompt, roles, self.rules) for prompt in prompts]
        counts = torch.stack([mask.sum(0) for mask in masks])
        if not isinstance(self.clusters, int):  # wrong ones are found before any decoding
            profile_vectors(torch.zeros(1, model.n_layers, self.steps, 1), self.clusters)
        if not counts.any():
            raise InterpError("No token of these prompts has a role. Give them `spans`, or add `rules`.")
        profiles = layer_profiles(model, prompts, masks, self.steps)
        clusters = cluster_layers(profiles, self.clusters) if isinstance(self.clusters, int) else self.clusters
        return ProfileFindings(
            clusters=clusters,
            roles=roles,
            features=feature_names(len(clusters), roles),
            vectors=profile_vectors(profiles, clusters).double().numpy(),
            counts=counts.numpy(),
            present=counts.numpy() > 0,
        )

    def _columns(self, examples: Sequence[Example]) -> dict[str, list[str]]:
        columns = {"label": [str(example.label) for example in examples]}
        for name in listed(self.against):
            columns[name] = list(map(str, column(examples, name, "against")))
        return columns

    def _predictor(self, vectors: Floats, groups: Ints, kind: str) -> Predict:
        def predict(fitted: Ints, labels: Labels, held: Ints) -> Floats:
            return self._searched(kind, vectors[fitted], labels, groups[fitted]).decision_function(vectors[held])

        return predict

    def _searched(self, kind: str, vectors: Floats, labels: Labels, groups: Ints) -> Any:
        """A scaler and a classifier whose C is chosen by inner folds of whole groups."""
        from sklearn.model_selection import GridSearchCV
        from sklearn.svm import SVC

        options = {"class_weight": "balanced", "random_state": self.seed}
        sparse = Logistic(l1_ratio=1, solver="liblinear", max_iter=1000, tol=1e-3, **options)
        pipeline = standardised(SVC(**options) if kind == "svc" else sparse)
        parts = split_groups(groups.tolist(), [1] * _INNER_FOLDS, self.seed, labels)
        folds = [(np.flatnonzero(parts != i), np.flatnonzero(parts == i)) for i in range(_INNER_FOLDS)]
        if any(len(set(labels[side])) < 2 for fold in folds for side in fold):
            return pipeline.fit(vectors, labels)
        search = GridSearchCV(pipeline, {"fit__C": _STRENGTHS}, scoring="roc_auc", cv=folds)
        return search.fit(vectors, labels).best_estimator_


def _with_roles(model: Model, labelling: Labelling, example: Example) -> Tokenized:
    """A row's `spans` map each role to a range of characters, or to several."""
    given = example.reply.row.get("spans", {})
    spans: dict[str, Any] = {}
    try:
        for role, ranges in unpacked(given).items():
            listed = np.array([] if ranges is None else list(ranges), dtype=np.int64).reshape(-1, 2).tolist()
            spans |= {f"{role}.{index}": span for index, span in enumerate(listed)}
    except (ValueError, TypeError, AttributeError):
        raise InterpError(f"""{example.where}: 'spans' is like {{"setup": [0, 12]}}, not {given!r:.60}.""") from None
    with located(example.where):
        prompt = labelling.prompt(example.reply.row)
        return model.tokenize([replace(prompt, spans={**prompt.spans, **spans})])[0]


def _agreement(vectors: Floats, values: Sequence[str]) -> float:
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.metrics import adjusted_rand_score

    return adjusted_rand_score(values, AgglomerativeClustering(len(set(values))).fit_predict(vectors))
