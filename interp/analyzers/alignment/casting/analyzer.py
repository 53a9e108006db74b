"""`interp fit cast`: teaches a target's features the neighbourhoods of a shadow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch.nn.functional import normalize

from interp.analyzers.alignment.casting.adapter import label_loss
from interp.analyzers.alignment.casting.cache import CastData
from interp.analyzers.alignment.casting.fitted import FittedCast
from interp.analyzers.alignment.casting.scoring import ridge, scored
from interp.analyzers.alignment.casting.training import CastTraining, Task
from interp.analyzers.alignment.casting.view import CastFindings, CastMetrics
from interp.analyzers.alignment.reading.features import Matrix
from interp.analyzers.alignment.reading.sources import Request, open_features
from interp.analyzers.alignment.reading.splitting import HeldOut
from interp.analyzers.alignment.whitening import Whitening, at_one_rank, checked_rank
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.training import training_device
from interp.engine import Model, Pool
from interp.errors import InterpError

_USUAL_RANK, _SHUFFLES = 256, 3


@checked
@dataclass(frozen=True, kw_only=True)
class Cast:
    """Casts a `shadow` into this model: trains a small adapter and an output head on the source's cached features."""

    shadow: Any
    """What `interp fit shadow` made, or its folder. A store or a matrix will do as well."""
    method: Literal["guidance", "fusion"] = "guidance"
    """Guidance needs no source afterwards. Fusion reads the source's features of every new input."""
    task: Literal["labels"] | Callable[..., Any] | None = None
    """A loss to add: a contrastive one on the column `label`, or `task(features, rows)`, with rows of the data."""
    site: str | None = None
    """By default a model's last layer, or the last site of a store."""
    pool: Pool | None = None
    """By default the mean for text, and else the model's own."""
    rank: PositiveInt | None = None
    """The width of the output head. By default an eighth of the items that are fitted on, and at most 256."""
    hidden: PositiveInt | None = None
    """The adapter's inner width. By default twice the target's."""
    whiten_source: bool = True
    """As in the paper. False only centres it, which suits a source that was trained for its cosines."""
    steps: PositiveInt = 200
    batch_size: Annotated[int, Field(ge=3)] = 256
    learning_rate: PositiveFloat = 5e-3
    held_out: HeldOut = None
    """A share or a number of the shadow's items. By default as a column `split` says, or the rows that the shadow
    lacks, or else a third."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "cast"
    artifact_type: ClassVar[type] = FittedCast

    def fit(self, model: Model | None, data: Any) -> FittedCast:
        requests = Request(data, "target", self.site, self.pool), Request(self.shadow, "shadow")
        fusion = self.method == "fusion"
        target, source = open_features(model, data, *requests)
        cache = CastData.of(target, source, self.held_out, fusion, self.seed)
        target, split, task = cache.target, cache.split, self._task(cache)
        rank = checked_rank(self.rank, len(split.fit), min(_USUAL_RANK, len(split.fit) // 8))
        features, (u, held_u) = target.at().float(), cache.source_features()
        h, held = features[split.fit], features[split.test]
        (own,) = at_one_rank([Whitening.of(h, rank)], [target.name], self.rank)
        (theirs,) = at_one_rank([Whitening.of(u, rank)], [cache.source.name], None)
        theirs = theirs if self.whiten_source else replace(theirs, scale=torch.ones_like(theirs.scale))
        sizes = (self.hidden or 2 * h.shape[1], self.steps, self.batch_size, self.learning_rate)
        train, generator = (
            CastTraining(fusion, *sizes, task, self.seed, training_device(model)),
            torch.Generator().manual_seed(self.seed),
        )

        def shuffled(x: Matrix) -> Matrix:
            return x[torch.randperm(len(x), generator=generator)]

        adapter, losses = train(h, u, own, theirs)
        controls = [train(h, shuffled(u), own, theirs) for _ in range(_SHUFFLES)]
        compared = {
            "target": held,
            "whitened": own(held),
            "ridge": ridge(h, u, held),
            "shuffled": torch.stack([one(held, None if held_u is None else shuffled(held_u)) for one, _ in controls]),
            "adapter": adapter(held, held_u, head=False),
            "cast": adapter(held, held_u),
        }
        if held_u is not None:
            both = torch.cat([normalize(held - h.mean(0), dim=1), normalize(held_u - u.mean(0), dim=1)], 1)
            compared |= {"source": held_u, **({"concatenated": both} if fusion else {})}
        classes = None if cache.classes is None else cache.classes[split.test]
        scores = scored(compared, split.groups[split.test], classes, self.seed)
        metrics = CastMetrics(
            **vars(scores),
            measure="neighbours" if classes is None else "accuracy",
            gain=scores.gains["cast"].value,
            rank=own.rank,
            sizes={"train": len(h), "test": len(held)},
            paired_by=cache.by,
            outside=held_u is None,
        )
        curves = {"cast": losses, "shuffled": np.mean([own for _, own in controls], axis=0).tolist()}
        return FittedCast.of(
            replace(self, shadow=cache.source.describe()),
            target.origin,
            CastFindings(metrics=metrics, target=target.space, source=cache.source.record(), losses=curves),
            sites=target.known_by,
            tensors=adapter.tensors(),
            cautions=[*cache.cautions, *scores.verdict.cautions],
        )

    def _task(self, cache: CastData) -> Task | None:
        """Training counts the rows that it fits on, and a task those of the data."""
        task, fit = self.task, cache.split.fit
        if task is None:
            return None
        if callable(task):
            rows = torch.from_numpy(np.array(cache.target.order)[fit])
            return lambda features, batch: task(features, rows[batch])
        if cache.classes is None:
            raise InterpError("task='labels' needs a column 'label' with at least two classes.")
        classes = torch.from_numpy(cache.classes[fit])
        return lambda features, batch: label_loss(features, classes[batch])
