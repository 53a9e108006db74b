"""One model's vectors for a list of items, wherever they come from."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.alignment.reading.items import Items
from interp.analyzers.alignment.reading.matrices import as_numbers
from interp.analyzers.base.artifact import Artifact, known_by, origin_of
from interp.engine import Model
from interp.errors import InterpError, counted
from interp.store import Store

Matrix = Float[Tensor, "item d"]
_ROUNDING = 4 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class FeatureSpace:
    """A model's site and pooling, as an artifact names them."""

    name: str
    site: str
    pool: str | None

    def __str__(self) -> str:
        """`gpt2 at resid_post.5 (mean)`."""
        details = ", ".join(self._details())
        return (
            self.name + ("" if self.site == "features" else f" at {self.site}") + (f" ({details})" if details else "")
        )

    def _details(self) -> list[str]:
        return [self.pool] if self.pool else []


@dataclass(frozen=True)
class RecordedSpace(FeatureSpace):
    """The same with all that an artifact keeps of a model other than its own."""

    model: dict[str, Any]
    fingerprint: dict[str, Any] | None
    edits: list[dict[str, Any]]

    def _details(self) -> list[str]:
        return super()._details() + ["under edits"] * bool(self.edits)


@dataclass(frozen=True)
class ItemFeatures:
    """One model's vectors for a list of items. They are computed by `at`, so that the items can be checked first."""

    name: str
    items: Items
    site: str
    layers: list[str]
    """The sites for a comparison by layer. `site` is among them."""
    pool: str | None
    read: Callable[[str], Tensor]
    origin: Model | Store | Artifact | None = None
    run: Callable[[Model], Tensor] | None = None
    """What another model of this architecture gives at `site`. None unless these come from a model."""
    order: list[int] | None = None

    def at(self, site: str | None = None) -> Matrix:
        """At `site`, by default the main one."""
        return self.checked(self.read(site or self.site), f"'{site or self.site}' of {self.name}")

    def checked(self, matrix: Tensor, name: str) -> Matrix:
        """The rows of these items, which must be finite and not all the same."""
        matrix = as_numbers(matrix, name)
        if len(bad := (~(matrix.amax(1).isfinite() & matrix.amin(1).isfinite())).nonzero()):
            raise InterpError(
                f"The features at {name} hold NaN or infinity in {counted(len(bad), 'row')}, first in row "
                f"{int(bad[0])} (counting from 0). Drop those items or, if half precision overflowed, compute them in "
                "float32."
            )
        matrix = matrix if self.order is None else matrix[self.order]
        highest, lowest = matrix.amax(0), matrix.amin(0)
        if (highest - lowest).max() <= _ROUNDING * highest.abs().max():
            raise InterpError(
                f"The features at {name} are constant: every item has the same vector. Check that the inputs "
                "differ, and that the site and the pooling can see them (a first token often cannot)."
            )
        return matrix

    def take(self, order: Sequence[int]) -> "ItemFeatures":
        rows = [index if self.order is None else self.order[index] for index in order]
        return replace(self, items=self.items.take(order), order=rows)

    @property
    def known_by(self) -> list[str]:
        return known_by(self.site, self.origin)

    @property
    def space(self) -> FeatureSpace:
        return FeatureSpace(self.name, self.site, self.pool)

    def describe(self) -> dict[str, Any]:
        """What an artifact records when these are among its settings."""
        return asdict(self.space)

    def record(self) -> RecordedSpace:
        known = origin_of(self.origin, self.known_by)
        model = {"name": self.name} if self.origin is None else known["model"]
        return RecordedSpace(self.name, self.site, self.pool, model, known["fingerprint"], known["fitted_under"])


def vectors_for(given: Any, width: int, space: FeatureSpace) -> Tensor:
    """What a user hands to a fitted map: `[..., width]`, finite."""
    vectors = as_numbers(given, "the vectors")
    if vectors.ndim == 0 or vectors.shape[-1] != width:
        raise InterpError(f"Vectors of {space} have {width} entries, and these have shape {list(vectors.shape)}.")
    if not vectors.isfinite().all():
        raise InterpError("The vectors hold NaN or infinity.")
    return vectors


@dataclass(frozen=True)
class ShadowSize:
    items: int
    width: int


@dataclass(frozen=True, kw_only=True)
class ShadowFindings:
    """What a shadow records beside its features."""

    metrics: ShadowSize
    source: FeatureSpace
    modality: str | None
    ids: list[str] | None
