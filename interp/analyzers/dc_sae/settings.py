"""The settings that decide a dictionary's weights."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

Share = Annotated[float, Field(ge=0, le=1)]
TwoOrMore = Annotated[int, Field(ge=2)]
View = Literal["augment", "resample", "sibling"]
BRANCHES = ("identity", "variation")


@dataclass(frozen=True, kw_only=True)
class DictionarySettings:
    """The settings that decide a dictionary's weights."""

    latents: PositiveInt = 512
    """In each branch."""
    k: PositiveInt = 16
    """Active latents in each branch."""
    steps: PositiveInt = 600
    learning_rate: PositiveFloat = 2e-3
    alpha_identity: NonNegativeFloat = 0.1
    """The weight of the identity branch's contrastive loss."""
    alpha_variation: NonNegativeFloat = 0.1
    """The same for the variation branch."""
    temperature: PositiveFloat = 0.3
    """The paper has 0.1, which left the identity branch knowing twice as much of the performer on tuning data."""
    warm_up: Share = 0.2
    """The share of the steps that only reconstruct."""
    ramp: Share = 0.2
    """The share over which the contrastive losses then rise."""
    works: TwoOrMore = 10
    """A batch is at most works x renditions x windows x positions."""
    renditions: TwoOrMore = 5
    """Of each work in a batch."""
    windows: PositiveInt | None = None
    """By default 1, or 4 where pivots must be found among several windows that have no `key`."""
    positions: PositiveInt = 8
    """Of each window in a batch."""
    pivots: PositiveInt = 4
    """Without a column `key`: how many of the most similar windows of other renditions are an anchor's pivots."""
    view: View | None = None
    """Where an anchor's second view comes from."""
    dead_after: PositiveInt = 50
    """Steps without firing, after which a latent counts as dead."""
    revival: NonNegativeFloat = 1 / 32
    """The weight of the loss that has dead latents reconstruct the error. 0 leaves them dead."""
    seed: NonNegativeInt = 0
