"""`interp fit shadow`: a source model's features, kept so that they can be cast without it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from interp.analyzers.alignment.reading.features import ShadowFindings, ShadowSize
from interp.analyzers.alignment.reading.sources import Request, open_features
from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.settings import checked
from interp.engine import Model, Pool
from interp.errors import InterpError
from interp.report import Block, Note, Verdict


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedShadow(Artifact[ShadowFindings]):
    """`shadow["features"]`, `shadow["hashes"]` and `shadow["ids"]` have a row for each item. It holds no input."""

    def findings(self) -> list[Block]:
        found, size = self.found, self.found.metrics
        keys = ["an id"] * bool(found.ids) + ["the SHA-256 of its input"] * bool(len(self.tensors["hashes"]))
        return [
            Verdict(
                None,
                f"The shadow of {found.source}: {size.items:,} items of width {size.width:,}, "
                f"{self['features'].nbytes / 1e6:.1f} MB. Each is known by {' and '.join(keys) or 'its row alone'}.",
            ),
            Note("To cast it: interp fit cast --model TARGET --data DATA --set shadow=FOLDER --out cast/"),
        ]


@checked
@dataclass(frozen=True, kw_only=True)
class Shadow:
    """Keeps a model's features of some items, with their ids and hashes, for `cast` to learn from without the model."""

    site: str | None = None
    """By default a model's last layer, or the last site of a store."""
    pool: Pool | None = None
    """By default the mean for text, and the model's own pooling for images and sound."""

    name: ClassVar[str] = "shadow"
    artifact_type: ClassVar[type] = FittedShadow

    def fit(self, model: Model | None, data: Any) -> FittedShadow:
        (source,) = open_features(model, data, Request(data, "source", self.site, self.pool))
        items = source.items
        if items.modality is not None and items.hashes is None and "id" not in items.columns:
            raise InterpError(
                f"The {items.modality} files of this store are no longer where it says, and it has no column 'id', so "
                "nothing could tell a shadow's items apart. Put the files back."
            )
        features, hashes = source.at().float(), bytearray.fromhex("".join(items.hashes or ()))
        size, ids = ShadowSize(*features.shape), items.columns.get("id")
        return FittedShadow.of(
            self,
            source.origin,
            ShadowFindings(metrics=size, source=source.space, modality=items.modality, ids=ids),
            sites=source.known_by,
            tensors={"features": features.contiguous(), "hashes": np.array(hashes, dtype=np.uint8).reshape(-1, 32)},
        )
