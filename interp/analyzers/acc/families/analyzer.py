"""The settings of a study of many prompts, and the steps from their circuits to families."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.acc.analyzer import ACC
from interp.analyzers.acc.circuit import SIDE_NAMES, PromptCircuit, head_shares
from interp.analyzers.acc.families.clusters import adjusted_rand, grow_tree, highest_cuts, separation
from interp.analyzers.acc.families.findings import (
    CircuitFamily,
    FamiliesFindings,
    GrainClusters,
    LabelCount,
    MedoidCosines,
    SignalSimilarity,
)
from interp.analyzers.acc.families.grains import (
    GRAINS,
    Grain,
    as_set,
    counted_edges,
    jaccard_distances,
    mean_distances,
    most_central,
    numbered,
)
from interp.analyzers.acc.families.labels import labels_of
from interp.analyzers.acc.families.merging import merge, roles_of
from interp.analyzers.acc.families.similarity import Drives, compare_groups, cosines, drives_of
from interp.analyzers.acc.families.view import CircuitFamiliesResult
from interp.analyzers.acc.source_circuits import circuits_for
from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.settings import checked
from interp.engine import Model, OneDNNMatmul, Prediction, Prompt, Tokenized, at_once, slices
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Ints, against_shuffles, with_shuffles

_COMPARED_LABELS, _FEW = 8, 10


@checked
@dataclass(frozen=True, kw_only=True)
class CircuitFamilies:
    """Cluster the circuits of many prompts: distances, medoids, a merged graph, and how alike their signals are."""

    circuit: Any = None
    """A result of acc, its file, or an `ACC` to trace with; by default the prompts are traced."""
    labels: list[str | int] | Path | str = "order"
    """`order` (of the spans, such as ABBA), `language` or `template` (of IOI), a list, or a file with `label`."""
    correct: Literal["top", "contrast", "any"] = "top"
    """The prompts that count: the answer is the top prediction, or only beats its contrast, or all of them."""
    grain: Grain = "channels"
    """That of the dendrogram, the clusters and the medoids. The labels are tested at all three."""
    clusters: Annotated[int, Field(ge=2)] | None = None
    """By default the tree is cut where the silhouette is best. Neither way looks at the labels."""
    min_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """A merged graph keeps the edges that this share of its circuits have."""
    members: PositiveInt = 5
    """How many of each group's most central circuits have their signals compared."""
    permutations: PositiveInt = 1000
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "circuit-families"
    result_type: ClassVar[type] = CircuitFamiliesResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> CircuitFamiliesResult:
        refuse_edits(model, self.name)
        tokenized = model.tokenize(prompts)
        labels = labels_of(tokenized, self.labels)
        correct, found = self._correct_circuits(model, tokenized)
        counted = [index for index in correct if counted_edges(found[index])]
        tallies = [Counter(labels[i] for i in rows) for rows in (range(len(labels)), correct, counted)]
        counts = [LabelCount(name, *(tally[name] for tally in tallies)) for name in sorted(set(labels))]
        if len(counted) < 2:
            raise InterpError(
                f"Of the prompts, the model answers {len(correct)} correctly, and "
                f"{len(counted)} of those have a circuit: too few to compare. Give more prompts, or loosen `correct` "
                "to 'contrast' or 'any'."
            )
        circuits, names = [found[index] for index in counted], [row.label for row in counts if row.counted]
        codes = np.array([names.index(labels[index]) for index in counted])
        grains = {grain: self._clustered(circuits, grain, codes) for grain in GRAINS}
        tree = grains[self.grain]
        distances = jaccard_distances(tree.sets)
        roles = roles_of([tokenized[i] for i in counted], [model.answers(tokenized[i]) for i in counted])
        clusters, by_label = (
            [most_central(distances, np.flatnonzero(groups == group)) for group in range(count)]
            for groups, count in ((tree.clusters, tree.main), (codes, len(names)))
        )
        families = [
            CircuitFamily(
                size=len(members),
                labels=dict(sorted(Counter(names[code] for code in codes[members]).items())),
                medoid=counted[members[0]],
                circuit=circuits[members[0]],
                merged=merge([circuits[i] for i in members], [roles[i] for i in members], self.min_share),
            )
            for members in clusters
        ]
        findings = FamiliesFindings(
            counts=counts,
            counted=counted,
            labels=labels,
            label_names=names,
            grains=grains,
            clusters=families,
            merged=merge(circuits, roles, self.min_share),
            head_shares=head_shares(circuits, (model.n_layers, model.n_heads)),
            similarity=self._similarity(model, circuits, clusters, by_label),
        )
        return CircuitFamiliesResult.of(self, model, tokenized, findings, cautions=_doubts(counts))

    def _correct_circuits(self, model: Model, prompts: list[Tokenized]) -> tuple[list[int], dict[int, PromptCircuit]]:
        """A prompt without an answer has its top prediction explained, and so counts."""
        if self.correct == "contrast" and any(prompt.prompt.contrast is None for prompt in prompts):
            raise InterpError("circuit-families.correct='contrast' needs a contrast for every prompt.")
        traced = list(range(len(prompts)))
        if self.correct != "any" and (self.circuit is None or isinstance(self.circuit, ACC)):  # a pass costs less
            with OneDNNMatmul(model.device):
                batches = slices(len(prompts), at_once(model.vocabulary.logit_bytes))
                predictions = [one for rows in batches for one in model.predict(prompts[rows])]
            traced = [index for index in traced if self._is_correct(predictions[index])]
        circuits = circuits_for(model, [prompts[index] for index in traced], self.circuit) if traced else []
        found = dict(zip(traced, circuits, strict=True))
        return [index for index in traced if self._is_correct(found[index].prediction)], found

    def _is_correct(self, prediction: Prediction) -> bool:
        if self.correct == "contrast":
            return (prediction.logit_diff or 0) > 0
        return self.correct == "any" or prediction.answer_rank in (None, 1)

    def _clustered(self, circuits: list[PromptCircuit], grain: Grain, codes: Ints) -> GrainClusters:
        names, sets = numbered([as_set(circuit, grain) for circuit in circuits])
        distances, labels = jaccard_distances(sets), int(codes.max()) + 1
        tree = grow_tree(distances, self.clusters and min(self.clusters, len(codes)))
        tests = None
        if 1 < labels < len(codes):
            draws = with_shuffles(codes, self.permutations, self.seed)
            tests = {
                "ari": against_shuffles(adjusted_rand(tree.clusters, draws)),
                # Each shuffle gets its own best cut too, so the choice is paid for.
                "best_ari": against_shuffles(
                    np.max([adjusted_rand(cut, draws) for cut in highest_cuts(tree.linkage, labels)], 0)
                ),
                "separation": against_shuffles(separation(distances, draws)),
            }
        return GrainClusters(
            **vars(tree), names=names, sets=sets, tests=tests, label_distances=mean_distances(distances, codes, labels)
        )

    def _similarity(
        self, model: Model, circuits: list[PromptCircuit], clusters: list[Ints], by_label: list[Ints]
    ) -> SignalSimilarity:
        groups = {"clusters": clusters} | ({"labels": by_label} if 1 < len(by_label) <= _COMPARED_LABELS else {})
        needed = sorted({int(i) for found in groups.values() for members in found for i in members[: self.members]})
        drives: dict[int, Drives] = {}
        with progress_bar(len(needed), "signals", "circuit") as bar:
            for index in needed:
                drives[index] = drives_of(model, circuits[index])
                bar.update()
        compared = {
            name: compare_groups([[drives[int(i)] for i in members[: self.members]] for members in found])
            for name, found in groups.items()
        }
        medoids = None
        if len(clusters) > 1:
            ours, theirs = (drives[int(members[0])] for members in clusters[:2])
            medoids = {
                side: MedoidCosines(ours[side].nodes, theirs[side].nodes, cosines(ours[side], theirs[side]))
                for side in SIDE_NAMES
            }
        return SignalSimilarity(compared["clusters"], compared.get("labels"), medoids)


def _doubts(counts: list[LabelCount]) -> list[str]:
    """Of labels that had enough prompts until the wrong answers were left out."""
    few = [f"{row.label} ({row.counted})" for row in counts if row.counted < _FEW <= row.prompts]
    return [f"Few prompts count for {', '.join(few)}, so what is said of them rests on little."] if few else []
