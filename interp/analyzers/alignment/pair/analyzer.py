"""`interp fit alignment`: whitening and one orthogonal map between two models' features."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.alignment.pair.fitted import FittedAlignment
from interp.analyzers.alignment.pair.layers import layer_grids, similarity_grids
from interp.analyzers.alignment.pair.levels import FittedMap, by_concept, by_item
from interp.analyzers.alignment.pair.study import MapScores
from interp.analyzers.alignment.pair.view import AlignmentFindings, AlignmentMetrics
from interp.analyzers.alignment.reading.features import ItemFeatures, Matrix
from interp.analyzers.alignment.reading.sources import Layers, Request, open_features
from interp.analyzers.alignment.reading.splitting import HeldOut
from interp.analyzers.base.settings import checked
from interp.engine import Model, Pool, untrained_copy
from interp.errors import InterpError

_COPIED_UNASKED = 1e9
"""Parameters, above which a second copy of the target is not made unless it is asked for."""


@checked
@dataclass(frozen=True, kw_only=True)
class Alignment:
    """How far one rotation carries a model's geometry into that of `target`, on held-out items, layer by layer."""

    target: Any
    """The other model or its name, or a store, a shadow or matrices of its features."""
    rank: PositiveInt | None = None
    """By default a tenth of the items that are fitted on, and at most 128."""
    site: str | None = None
    """Where the map starts. By default a model's last layer, or the last site of a store."""
    target_site: str | None = None
    """Where the map ends; by default the target's last layer."""
    pool: Pool | None = None
    """By default the mean for text, and the model's own pooling for images and sound."""
    target_pool: Pool | None = None
    """As `pool`, for the target."""
    layers: Layers = True
    """The layers or sites of the heat maps. By default every block, or all that a store holds."""
    target_layers: Layers | None = None
    """By default as `layers`."""
    level: Literal["item", "concept"] = "item"
    """With `concept`, the centroids of the column `label` are the items."""
    held_out: HeldOut = None
    """A share or a number of items. By default as a column `split` says, or else a third."""
    untrained: Any = None
    """Whether to run an untrained copy of the target, or a store of one. By default, for a model under 1B weights."""
    permutations: NonNegativeInt = 200
    """For mutual kNN and CKA, which 0 leaves out, and for the shuffles of concepts."""
    whiten: bool = True
    """False rotates the raw features, uncentred, where pointwise cosines are high even for shuffled pairs."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "alignment"
    artifact_type: ClassVar[type] = FittedAlignment

    def __post_init__(self) -> None:
        if not self.whiten and (self.rank is not None or self.level == "concept"):
            raise InterpError("whiten=False keeps every dimension of every item, so it takes no `rank` or `level`.")
        if self.level == "concept" and self.held_out is not None:
            raise InterpError("Concepts are cross-validated, so level='concept' takes no `held_out`.")
        if self.permutations < 19 and (self.permutations or self.level == "concept"):
            raise InterpError(f"A test at 5% takes at least 19 `permutations`, not {self.permutations}.")

    def fit(self, model: Model | None, data: Any) -> FittedAlignment:
        target_layers = self.layers if self.target_layers is None else self.target_layers
        requests = [
            Request(data, "source", self.site, self.pool, self.layers),
            Request(self.target, "target", self.target_site, self.target_pool, target_layers),
        ]
        if not isinstance(self.untrained, bool | None):
            requests.append(Request(self.untrained, "untrained", self.target_site, self.target_pool))
        source, target, *given = open_features(model, data, *requests)
        self._check_untrained(target, *given)

        def untrained(side: ItemFeatures) -> tuple[ItemFeatures, Matrix] | None:
            return (given[0], given[0].at()) if given else self._copied(side)

        if self.level == "concept":
            found = by_concept([source, target], untrained, self.rank, self.permutations, self.seed)
        else:
            found = by_item([source, target], untrained, self.rank, self.held_out, self.whiten, self.seed)
        return FittedAlignment.of(
            replace(self, target=target.describe(), untrained=given[0].describe() if given else self.untrained),
            source.origin,
            AlignmentFindings(self._metrics(found), source.space, target.record(), [source.layers, target.layers]),
            sites=source.known_by,
            tensors={
                "rotation": found.rotation,
                **found.whitenings[0].tensors("source"),
                **found.whitenings[1].tensors("target"),
            },
            cautions=[*found.cautions, *self._cautions(found.metrics.scores)],
        )

    def _check_untrained(self, target: ItemFeatures, given: ItemFeatures | None = None) -> None:
        if self.untrained is True and target.run is None:
            raise InterpError(
                f"An untrained copy is made from a model, and {target.name} is given by its features. Capture "
                "`interp.engine.untrained_copy(model)` too, and give that store as `untrained`."
            )
        if given and given.pool and target.pool and (given.site, given.pool) != (target.site, target.pool):
            raise InterpError(
                f"The target is {target.space}, and the control {given.space}. They must have one site and one pooling."
            )

    def _copied(self, target: ItemFeatures) -> tuple[ItemFeatures, Matrix] | None:
        model = target.origin
        if self.untrained is False or target.run is None or not isinstance(model, Model):
            return None
        if self.untrained is None and sum(weight.numel() for weight in model.module.parameters()) > _COPIED_UNASKED:
            return None
        return target, target.checked(target.run(untrained_copy(model, self.seed)), f"the untrained {target.name}")

    def _metrics(self, found: FittedMap) -> AlignmentMetrics:
        scores, sides, readers, count = found.metrics.scores, found.sides, found.readers, self.permutations
        return AlignmentMetrics(
            **vars(found.metrics),
            displacement=scores.fitted["displacement"].value,
            pointwise=scores.fitted["pointwise"].value,
            offset=scores.fitted["offset"].value,
            shuffled=scores.shuffled["displacement"].value,
            untrained=scores.untrained["displacement"].value if scores.untrained else None,
            exact_rotation=scores.rotation["displacement"].value,
            rank=len(found.rotation),
            similarity=similarity_grids(sides, readers, found.reference, count, self.seed) if count else None,
            layers=layer_grids(sides, readers, found.grid_holdout, self.seed),
        )

    def _cautions(self, scores: MapScores) -> list[str]:
        cautions = scores.verdict.cautions
        if not self.whiten:
            cautions.append(
                f"Without centring, shuffled pairs score {scores.shuffled['pointwise'].value:.2f} pointwise, "
                "through the mean alone. Read the pointwise cosine against that, not against zero."
            )
        return cautions
