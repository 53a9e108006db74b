"""A cast: a function of the target's features, and an edit of the target."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from interp.analyzers.alignment.casting.adapter import POOLS, Adapt, Adapter
from interp.analyzers.alignment.casting.view import CastFindings, cast_report
from interp.analyzers.alignment.reading.features import vectors_for
from interp.analyzers.base.artifact import Artifact
from interp.engine import Model
from interp.errors import InterpError
from interp.report import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedCast(Artifact[CastFindings]):
    """`cast.embed(model, inputs)` and `cast.transform(features)` give the new features, output head included.
    `with model.edit(cast):` attaches the adapter alone."""

    source_features: Any = None
    """For a fusion, the source's features of the inputs that it is used on."""

    def with_source(self, features: Any) -> Self:
        return replace(self, source_features=features)

    def transform(self, features: Any, *, head: bool = True) -> Tensor:
        """`[..., rank]` from the target's pooled `[..., d]`; without the `head`, `[..., d]`."""
        adapter = Adapter.stored(self.tensors)
        h, u = vectors_for(features, len(adapter.gate), self.found.target).float(), self._source()
        if u is not None and u.shape[:-1] != h.shape[:-1]:
            raise InterpError(f"The features are {list(h.shape)} and the source's {list(u.shape)}: one row for each.")
        return adapter(h, u, head).to(features.device if isinstance(features, Tensor) else "cpu")

    def embed(self, model: Model, inputs: Any, *, head: bool = True) -> Tensor:
        """Runs the target on new inputs, at the site and with the pooling that it was cast at."""
        site, pool = self._place(model)
        if any(isinstance(edit, Adapt) for edit in model.edits):
            raise InterpError("A cast is attached already, so `embed` would adapt twice. Call it outside the block.")
        return self.transform(model.capture(inputs, site, pool=pool)[site].flatten(1), head=head)

    def edits(self, model: Model) -> list[Adapt]:
        (site, pool), source = self._place(model), self._source()
        adapter = Adapter.stored(self.tensors).to(model.device)
        return [Adapt(site, adapter, pool, model.causal, None if source is None else torch.atleast_2d(source))]

    def findings(self) -> list[Block]:
        return cast_report(self)

    def _place(self, model: Model) -> tuple[str, Any]:
        self.check(model)
        target = self.found.target
        if target.pool not in POOLS:
            raise InterpError(
                f"This was cast into {target}, which does not say how to pool a model. Use `transform`, or "
                "cast from the model or from a store made with `pool`."
            )
        return target.site, target.pool

    def _source(self) -> Tensor | None:
        if "value" not in self.tensors:
            if self.source_features is not None:
                raise InterpError("Guidance reads no source, so these features would be ignored. Leave them out.")
            return None
        if self.source_features is None:
            raise InterpError(
                f"A fusion reads the features of {self.found.source} too. Give them with `cast.with_source(u)`, "
                "or cast by guidance, which needs none."
            )
        return vectors_for(self.source_features, self.tensors["value"].shape[1], self.found.source).float()
