"""`interp fit joint-alignment`: a rotation for each of several models into one space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.alignment.cosines import Samples, estimates
from interp.analyzers.alignment.joint.fitted import FittedJoint
from interp.analyzers.alignment.joint.scores import agreement, dependence, hits, probed
from interp.analyzers.alignment.joint.view import JointFindings, JointMetrics, PartProbes
from interp.analyzers.alignment.pair.holdout import ItemHoldout, Whitened
from interp.analyzers.alignment.pair.levels import USUAL_RANK
from interp.analyzers.alignment.reading.pairing import paired
from interp.analyzers.alignment.reading.sources import open_features, requests_for
from interp.analyzers.alignment.reading.splitting import HeldOut, Split, column, one_of_each, split_items
from interp.analyzers.alignment.rotation import joint_rotation
from interp.analyzers.alignment.similarity import REFERENCE_ITEMS
from interp.analyzers.alignment.whitening import at_one_rank, checked_rank
from interp.analyzers.base.settings import Names, checked
from interp.engine import Model, Pool
from interp.errors import InterpError
from interp.stats import class_codes


@checked
@dataclass(frozen=True, kw_only=True)
class JointAlignment:
    """Rotates a model and all its `targets` into one space, and divides that into a shared and a private part."""

    targets: Annotated[tuple[Any, ...], Field(min_length=1)]
    """The other models or their names, or stores, shadows or matrices of their features."""
    rank: PositiveInt | None = None
    """By default a tenth of the items that are fitted on, and at most 128."""
    part: PositiveInt | None = None
    """The dimensions of the shared part, and as many of the private one. By default a quarter of the rank."""
    sites: Names | None = None
    """One for all models, or one for each, the first model's first."""
    pools: tuple[Pool, ...] | Pool | None = None
    """One for all the models, or one for each."""
    held_out: HeldOut = None
    """A share or a number of items to score on."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "joint-alignment"
    artifact_type: ClassVar[type] = FittedJoint

    def fit(self, model: Model | None, data: Any) -> FittedJoint:
        matched = paired(open_features(model, data, *requests_for([data, *self.targets], self.sites, self.pools)))
        sides, split = matched.sides, split_items(matched.sides, self.held_out, self.seed)
        wanted = checked_rank(self.rank, len(split.fit), min(USUAL_RANK, len(split.fit) // 10))
        holdout, names = ItemHoldout.of(split, wanted, self.seed), [side.name for side in sides]
        whitenings = at_one_rank([holdout.whitening(side.at()) for side in sides], names, self.rank)
        rank = whitenings[0].rank
        if 2 * (part := self.part or max(rank // 4, 1)) > rank:
            raise InterpError(f"A shared and a private part of {part} each do not fit in rank {rank}. Lower `part`.")
        whitened = [holdout.whitened(side.at(), own) for side, own in zip(sides, whitenings, strict=True)]
        joint = joint_rotation([one.fit for one in whitened])
        common = [Whitened(one.fit @ own, one.test @ own) for one, own in zip(whitened, joint.rotations, strict=True)]
        parts = {"shared": slice(part), "private": slice(rank - part, rank), "all": slice(rank)}
        agreed = agreement([one.test for one in common], whitened, parts, holdout.scorer, self.seed)
        reference = one_of_each(np.arange(len(split.test)), split.groups[split.test], REFERENCE_ITEMS, self.seed)
        metrics = JointMetrics(
            **vars(agreed),
            rank=rank,
            part=part,
            sizes={"train": len(split.fit), "test": len(split.test)},
            paired_by=matched.by,
            probes=self._probes(common, column(sides, "label"), parts, split),
            dependence=[
                dependence(one.test[reference, parts["shared"]], one.test[reference, parts["private"]], self.seed)
                for one in common
            ],
            sweeps=joint.sweeps,
        )
        return FittedJoint.of(
            replace(self, targets=tuple(side.describe() for side in sides[1:])),
            sides[0].origin,
            JointFindings(metrics, [sides[0].space, *(side.record() for side in sides[1:])]),
            sites=sides[0].known_by,
            tensors={"rotations": joint.rotations}
            | {key: value for index, own in enumerate(whitenings) for key, value in own.tensors(str(index)).items()},
            cautions=[*matched.cautions, *split.cautions],
        )

    def _probes(
        self, common: Sequence[Whitened], labels: list[str] | None, parts: dict[str, slice], split: Split
    ) -> PartProbes | None:
        """None unless the labels are classes: at least two, with two items each on average."""
        classes = class_codes(labels or [])
        if labels is None or not 2 <= len(set(classes[split.fit])) <= len(split.fit) // 2:
            return None
        samples: dict[Any, Samples] = {
            (index, name): probed(one.fit[:, axes], one.test[:, axes], classes, split)
            for index, one in enumerate(common)
            for name, axes in parts.items()
        }
        samples["majority"] = hits(np.bincount(classes[split.fit]).argmax(), classes, split)
        found = estimates(samples, self.seed)
        models = [{name: found[index, name] for name in parts} for index in range(len(common))]
        return PartProbes(found["majority"], models)
