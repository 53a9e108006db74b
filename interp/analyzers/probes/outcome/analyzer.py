"""`interp fit outcome`: does the shape of a probe's trajectory predict how the reasoning will end?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt

from interp.analyzers.base.data import Data
from interp.analyzers.base.settings import Names, checked, listed
from interp.analyzers.probes.data.examples import Example, activations_of, choose_sites, column, digest, visible
from interp.analyzers.probes.data.labelling import Labelling
from interp.analyzers.probes.data.logprobs import mean_logprobs
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation, Labels, bands
from interp.analyzers.probes.evaluation.trajectory_features import TrajectoryFeatures
from interp.analyzers.probes.outcome.classifiers import Kind, as_arrays, fit_classifier, importances
from interp.analyzers.probes.outcome.fitted import FittedOutcome
from interp.analyzers.probes.outcome.study import Pairs, TrajectoryStudy
from interp.analyzers.probes.outcome.view import OutcomeFindings, OutcomeMetrics
from interp.analyzers.probes.probe.findings import ProbeFindings, Transcription
from interp.analyzers.probes.probe.fitted import FittedProbe, has_seen
from interp.analyzers.probes.probe.readouts import TrajectoryScorer, series, untrained
from interp.analyzers.probes.probe.view import ProbeResult
from interp.engine import Model
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Floats
from interp.store import Store


@checked
@dataclass(frozen=True, kw_only=True)
class Outcome(Labelling):
    """Predicts a reply's `label` from a probe's trajectory over its reasoning, beside the static probe."""

    probe: FittedProbe | Path
    """Fitted on other questions than these."""
    classifier: Kind = "forest"
    """`forest`, `logistic` or `boosted`."""
    trees: PositiveInt = 1000
    """In the forest."""
    features: tuple[str, ...] | None = None
    """Groups of features; by default all six."""
    resample: Annotated[int, Field(ge=2)] | None = None
    """Stretch each trajectory to so many points first, which hides its length."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """By default as a column `split` says, or else half of the groups train the classifier, and half test it."""
    cuts: tuple[PositiveInt, ...] = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
    """Early warning after this many tokens of reasoning. Those that nine traces in ten do not reach are left out."""
    percentages: tuple[Annotated[int, Field(gt=0, lt=100)], ...] = (25, 50, 75)
    """Shares of the reasoning at which to cut it and fit again."""
    feature_subsets: bool = False
    """Whether to try every set of the groups of features."""
    baseline_columns: Names = ()
    """Columns to predict from as one more control, such as who wrote each solution."""
    permutations: PositiveInt = 3
    check_model: bool = True

    name: ClassVar[str] = "outcome"
    artifact_type: ClassVar[type] = FittedOutcome
    result_type: ClassVar[type] = ProbeResult

    def __post_init__(self) -> None:
        super().__post_init__()
        self._transformer.get_feature_names_out()  # checks the groups

    def fit(self, model: Model | None, data: Any) -> FittedOutcome:
        data = Data.of(data)
        probe: FittedProbe[ProbeFindings] = FittedProbe.given(self.probe, "probe", self.check_model)
        source = data.origin(model)
        probe.check_use(source)
        labelled, left_out = self.examples(model, data)
        examples = [example for example in labelled if example.spans.reasoning]
        if not examples:
            raise InterpError(
                "No example has any reasoning to follow. Reasoning is what a reply holds between its template's "
                "`think_tags`, or before `answer_marker` or `answer_from`. Replies come from a column "
                "'response', or are generated for a `label` function."
            )
        _refuse_seen(probe, examples)
        partition, cautions = Partition.of(examples, data.windows_of), []
        cross_validation = CrossValidation(partition, partition.folds(self.folds, self.seed), self.seed)
        columns = self._columns(examples)
        pairs, *random_pairs = self._followed(source, probe.scorer, examples)
        logprobs = mean_logprobs(model, examples)
        if logprobs is None:
            cautions.append("There is no control on log-probabilities: it needs the model, or a column 'logprobs'.")

        features, lengths = self._transformer.transform(pairs), np.array([[len(q), len(c)] for q, c in pairs], float)
        random = np.random.default_rng(self.seed)
        with progress_bar(None, "classify", "model") as bar:

            def classified(features: Floats, labels: Labels) -> Any:
                bar.update()
                return fit_classifier(self.classifier, features, labels, self.trees, self.seed)

            study = TrajectoryStudy(cross_validation, self._transformer, classified)
            scores = study.of(features)
            controls = {
                "static": study.oriented([c[-1] for _, c in pairs]),
                "length": study.of(np.c_[lengths, lengths[:, 1] / np.maximum(lengths[:, 0], 1)]),
                "prompt": study.of_pairs([(q, c[:0]) for q, c in pairs]),
                "tfidf": cross_validation.of_text(
                    visible(model, examples, [example.before_answer for example in examples])
                ),
                **({} if logprobs is None else {"logprob": study.oriented(logprobs)}),
                "shuffled_time": np.stack(
                    [study.of_pairs([(q, random.permutation(c)) for q, c in pairs]) for _ in range(self.permutations)]
                ),
                "permuted": cross_validation.permuted(study.predictor(features), self.permutations),
                "untrained": np.stack([study.of_pairs(own) for own in random_pairs]),
                **({} if columns is None else {"columns": study.of(columns)}),
            }
            by_tokens, by_share = study.early_warning(model, pairs, self.cuts, self.percentages)
            subsets = study.subsets(pairs) if self.feature_subsets else None
            classifier = classified(features[cross_validation.fitted], partition.labels[cross_validation.fitted])

        names = self._transformer.get_feature_names_out()
        metrics = OutcomeMetrics(
            **vars(cross_validation.board(scores, scores > 0.5, controls)),
            **vars(cross_validation.counted),
            early_warning=by_tokens,
            by_percentage=by_share,
            feature_subsets=subsets,
            importances=dict(zip(names, importances(self.classifier, classifier), strict=True)),
            left_out=left_out,
            no_reasoning=len(labelled) - len(examples),
        )
        held, seen = cross_validation.held, partition.remembered(cross_validation.fitted)
        findings = OutcomeFindings(
            metrics=metrics,
            reads=replace(probe.found.reads, **vars(Transcription.of(self))),
            kind=probe.found.kind,
            bands=bands([pairs[index][1] for index in held], partition.labels[held], partition.groups[held], self.seed),
        )
        return FittedOutcome.of(
            self,
            source,
            findings,
            sites=probe.scorer.sites,
            tensors={
                **FittedProbe.named(probe.scorer.readout),
                **{f"classifier.{name}": array for name, array in as_arrays(self.classifier, classifier).items()},
                **{key: torch.cat([probe.tensors[key], own]) for key, own in seen.items()},
                **cross_validation.record(scores),
                "test.static": controls["static"],
            },
            cautions=[*partition.cautions, *cautions],
        )

    @property
    def _transformer(self) -> TrajectoryFeatures:
        return TrajectoryFeatures(self.features, self.resample)

    def _followed(self, source: Model | Store, scorer: TrajectoryScorer, examples: list[Example]) -> list[Pairs]:
        """Each example's `q` and `c` under the probe, and then under each untrained one of its shape.

        Their logits are given the probe's mean and spread. Left as they are, a fresh network's probabilities would all
        lie near one half and a shuffled one's at 0 or 1, and the features that use thresholds would see nothing.
        """
        if isinstance(source, Store) and source.pooled:
            raise InterpError("A trajectory needs every position, and this store holds one vector for each text.")
        sites = choose_sites(source, scorer.sites, range)
        random = [untrained(scorer.readout, self.seed + draw) for draw in range(self.permutations)]
        firsts, found = [scorer.first_read(len(example.spans.prompt)) for example in examples], {}
        for index, block in activations_of(
            source, sites, examples, [range(example.before_answer) for example in examples]
        ):
            found[index] = torch.stack([one.logits_along(block, firsts[index]) for one in (scorer.readout, *random)])
        spread, mean = torch.std_mean(torch.cat(list(found.values()), 1), 1, correction=0, keepdim=True)
        followed = []
        for index, (example, first) in enumerate(zip(examples, firsts, strict=True)):
            logits = mean[0] + (found[index] - mean) * torch.where(spread > 0, spread[0] / spread, 0)
            trajectories = torch.nn.functional.pad(logits.sigmoid(), (first, 0), value=scorer.prior)
            followed.append([series(one, example.spans, first) for one in trajectories.numpy()])
        return list(zip(*followed, strict=True))

    def _columns(self, examples: list[Example]) -> Floats | None:
        """A column of numbers as it is, and any other one-hot."""
        parts = []
        for name in listed(self.baseline_columns):
            values = column(examples, name, "baseline_columns")
            try:
                parts.append(np.array(values, dtype=np.float64).reshape(len(values), -1))
            except (TypeError, ValueError):
                codes = np.unique(list(map(str, values)), return_inverse=True)[1]
                parts.append((codes[:, None] == np.arange(codes.max() + 1)).astype(np.float64))
        return np.hstack(parts) if parts else None


def _refuse_seen(probe: FittedProbe, examples: Sequence[Example]) -> None:
    if (seen := has_seen(probe, "texts", [digest(example.identity) for example in examples])).any():
        raise InterpError(
            f"The probe was fitted on {int(seen.sum()):,} of these {len(examples):,} texts, such as that of "
            f"{examples[int(seen.int().argmax())].where}. The same text on both sides would flatter every figure: fit "
            "the probe on other questions, or remove these."
        )
    groups = sorted({example.group for example in examples if example.group is not None})
    if (seen := has_seen(probe, "groups", list(map(digest, groups)))).any():
        raise InterpError(
            f"The probe was fitted on {int(seen.sum()):,} of these groups, such as "
            f"{groups[int(seen.int().argmax())]!r}, so the figures would not be held out. Remove those rows or, if "
            "only the names are the same, rename these groups."
        )
