"""Compares two models at the level of items or of concepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.alignment.cosines import centroids
from interp.analyzers.alignment.pair.holdout import ConceptHoldout, Holdout, ItemHoldout, aligned
from interp.analyzers.alignment.pair.study import HeldOutScores, HeldOutStudy, conditions, shuffled_fits
from interp.analyzers.alignment.reading.features import ItemFeatures, Matrix
from interp.analyzers.alignment.reading.pairing import paired
from interp.analyzers.alignment.reading.splitting import column, one_of_each, sampled, split_items
from interp.analyzers.alignment.rotation import procrustes, rotated
from interp.analyzers.alignment.similarity import REFERENCE_ITEMS
from interp.analyzers.alignment.whitening import Whitening, at_one_rank, checked_rank
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import Ints, class_codes

USUAL_RANK = 128
_GRID_FIT, _GRID_TEST = 10_000, 2_000
_FEWEST_CONCEPTS = 6
Untrained = Callable[[ItemFeatures], tuple[ItemFeatures, Matrix] | None]
"""From the target, the untrained control and its features."""


@dataclass(frozen=True)
class FittedMap:
    """The fitted map between two models' features, with its held-out scores."""

    sides: Sequence[ItemFeatures]
    readers: Sequence[Callable[[str], Matrix]]
    """For each side, a site's vectors: one row for each item or concept."""
    whitenings: Sequence[Whitening]
    rotation: Tensor
    metrics: HeldOutStudy
    grid_holdout: Holdout
    reference: Ints
    cautions: list[str]


def by_item(
    sides: Sequence[ItemFeatures],
    untrained: Untrained,
    rank: int | None,
    held_out: float | None,
    whiten: bool,
    seed: int,
) -> FittedMap:
    matched = paired(sides)
    sides, split = matched.sides, split_items(matched.sides, held_out, seed)
    wanted = checked_rank(rank, len(split.fit), min(USUAL_RANK, len(split.fit) // 10))
    x, y = (side.at() for side in sides)
    if not whiten:
        _check_raw(x, y, len(split.fit))
    holdout = ItemHoldout.of(split, wanted if whiten else None, seed)
    whitenings = at_one_rank([holdout.whitening(x), holdout.whitening(y)], [side.name for side in sides], rank)
    holdout = replace(holdout, rank=whitenings[0].rank if whiten else None)
    a, b = holdout.whitened(x, whitenings[0]), holdout.whitened(y, whitenings[1])
    control = untrained(sides[1])
    fresh = None if control is None else control[1][_rows_of(control[0], sides[1])]
    study = HeldOutScores(conditions(holdout, a, b, rotated(x, seed), fresh), shuffled_fits(a, b, seed))
    labels = column(sides, "label")
    metrics = HeldOutStudy(
        sizes={"train": len(split.fit), "test": len(split.test)},
        paired_by=matched.by,
        scores=study.scores(holdout.scorer, seed),
        class_scores=study.of_classes(class_codes(labels)[split.test], seed) if labels else None,
    )
    fewer = replace(split, fit=sampled(split.fit, _GRID_FIT, seed), test=sampled(split.test, _GRID_TEST, seed))
    return FittedMap(
        sides,
        [side.at for side in sides],
        whitenings,
        procrustes(a.fit, b.fit),
        metrics,
        ItemHoldout.of(fewer, holdout.rank, seed),
        one_of_each(np.arange(len(x)), split.groups, REFERENCE_ITEMS, seed),
        [*matched.cautions, *split.cautions, *study.cautions],
    )


def by_concept(
    sides: Sequence[ItemFeatures], untrained: Untrained, rank: int | None, permutations: int, seed: int
) -> FittedMap:
    """The two sides need share only their labels. The scores are cross-validated, and the map is of all concepts."""
    names = _concepts(sides)
    count, fitted_on = len(names), ConceptHoldout.fitted_on(len(names))
    wanted = checked_rank(rank, fitted_on, min(USUAL_RANK, fitted_on // 10), "concepts")
    readers = [lambda site, side=side: _centroids(side, side.at(site)) for side in sides]
    x, y = (_centroids(side, side.at()) for side in sides)
    whitenings = at_one_rank([Whitening.of(x, wanted), Whitening.of(y, wanted)], [side.name for side in sides], rank)
    holdout = ConceptHoldout.of(count, whitenings[0].rank, seed)
    a, generator, nulls = holdout.whitened(x), torch.Generator().manual_seed(seed), []
    with progress_bar(permutations, "shuffles", "") as bar:
        for _ in range(permutations):
            nulls.append(aligned(a, holdout.whitened(y[torch.randperm(count, generator=generator)])))
            bar.update()
    if (control := untrained(sides[1])) is not None:
        _concepts([sides[1], control[0]])
    fresh = None if control is None else _centroids(*control)
    study = HeldOutScores(conditions(holdout, a, holdout.whitened(y), rotated(x, seed), fresh), nulls)
    metrics = HeldOutStudy(
        sizes={"train": fitted_on, "test": count - fitted_on},
        folds=len(holdout.fit),
        paired_by="label",
        scores=study.scores(holdout.scorer, seed),
        class_scores=None,
    )
    rotation = procrustes(whitenings[0](x), whitenings[1](y))
    reference = sampled(np.arange(count), REFERENCE_ITEMS, seed)
    return FittedMap(sides, readers, whitenings, rotation, metrics, holdout, reference, study.cautions)


def _rows_of(control: ItemFeatures, target: ItemFeatures) -> list[int] | slice:
    """The control's rows in the order that the target's have now."""
    if control.items is target.items:
        return slice(None)
    as_given = target.take(np.argsort(target.order or range(len(target.items))).tolist())
    rows = paired([as_given, control]).sides[1].order or []
    return [rows[index] for index in target.order or range(len(rows))]


def _check_raw(x: Matrix, y: Matrix, count: int) -> None:
    if x.shape[1] != y.shape[1]:
        raise InterpError(
            f"Without whitening the two widths must be equal, and they are {x.shape[1]} and {y.shape[1]}."
        )
    if count < 2 * x.shape[1]:
        raise InterpError(
            f"Too few items: without whitening the rank is the width, {x.shape[1]}, which takes {2 * x.shape[1]:,} "
            f"items to fit on, and there are {count:,}."
        )


def _concepts(sides: Sequence[ItemFeatures]) -> list[str]:
    if side := next((side for side in sides if "label" not in side.items.columns), None):
        raise InterpError(f"level='concept' needs a column 'label', and the items of {side.name} have none.")
    ours, theirs = (set(side.items.columns["label"]) for side in sides)
    for side, alone in zip(sides, (ours - theirs, theirs - ours), strict=True):
        if alone:
            raise InterpError(
                f"The labels do not match: {len(alone):,}, such as {min(alone)!r:.60}, are only in {side.name}. "
                "Give both the same concepts, spelt alike."
            )
    if len(ours) < _FEWEST_CONCEPTS:
        raise InterpError(f"Too few concepts: there are {len(ours)}, and holding some out takes {_FEWEST_CONCEPTS}.")
    return sorted(ours)


def _centroids(side: ItemFeatures, x: Matrix) -> Matrix:
    """In the order of the labels' names."""
    return centroids(x, np.unique(side.items.columns["label"], return_inverse=True)[1])
