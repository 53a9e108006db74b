"""`Steer`: a function of one site's vectors, with a strength that is 0 for no change."""

from abc import abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import Edit, Feed, Site, upcast
from interp.errors import InterpError

Hidden = Float[Tensor, "batch column d"]
Strength = float | Float[Tensor, "batch 1 1"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Steer(Edit):
    """An edit that says for itself which tokens it moves, so that it can also be applied to a capture."""

    strength: float | tuple[float, ...] = 1.0
    """One number, or one for each prompt of the call."""

    formula: ClassVar[str]
    """The name of its function in `plain_torch`."""

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        """In the dtype of `hidden`."""

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if value.shape[2:] != (self.width,):
            raise InterpError(
                f"This steer moves vectors of width {self.width}, but a token of '{site}' has shape "
                f"{list(value.shape[2:])} in this model. Fit it on this model."
            )
        if self.strength == 0:
            return value
        with torch.autocast(value.device.type, enabled=False):
            return self.steered(value, feed, self._by_row(value, feed))

    def apply(self, hidden: Hidden, feed: Feed | None = None) -> Hidden:
        """On activations at hand: by default those of whole, unpadded prompts."""
        feed = feed or Feed.unpadded(*hidden.shape[:2])
        return self.change(hidden, Site("module", path=str(self.site)), feed, feed.real)

    def at_strength(self, strength: float | tuple[float, ...]) -> Self:
        return replace(self, strength=strength)

    def to(self, device: torch.device) -> Self:
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: one.to(device) if isinstance(one, Tensor) else one for name, one in held.items()})  # type: ignore[arg-type]

    def _by_row(self, value: Tensor, feed: Feed) -> Strength:
        if not isinstance(self.strength, tuple):
            return self.strength
        if len(self.strength) != (prompts := len(feed.all_lengths)):
            raise InterpError(
                f"The steer has {len(self.strength)} values, one for each prompt, but this call has {prompts} "
                "prompts or rows. For a sweep, repeat the prompt once for each value."
            )
        return torch.tensor(self.strength, dtype=upcast(value).dtype)[feed.rows].view(-1, 1, 1).to(value.device)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Offset(Steer):
    """`h + strength * vector`, at every token or from the prompt's last `onward`."""

    vector: Float[Tensor, "d"]
    onward: bool = False

    formula: ClassVar[str] = "add"

    @property
    def width(self) -> int:
        return len(self.vector)

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        where = feed.positions >= (feed.prompt_lengths[:, None] - 1) * self.onward
        return (h + strength * where.to(h)[..., None] * self.vector.to(h)).to(hidden.dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scrambled(Steer):
    """The control of any steer: it moves the same tokens by the same lengths, in random directions."""

    original: Steer
    seed: int

    @property
    def width(self) -> int:
        return self.original.width

    def steered(self, hidden: Hidden, feed: Feed, strength: Strength) -> Hidden:
        h = upcast(hidden)
        step = self.original.steered(h, feed, strength) - h
        # One matrix for all tokens, so a steer along a fixed direction stays along a fixed one.
        direction = torch.nn.functional.normalize(step @ self._mixing.to(h), dim=-1)
        return (h + direction * step.norm(dim=-1, keepdim=True)).to(hidden.dtype)

    @cached_property
    def _mixing(self) -> Tensor:
        return torch.randn(self.width, self.width, generator=torch.Generator().manual_seed(self.seed))


def random_steers(steer: Steer, count: int, seed: int) -> list[Steer]:
    seeds = torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [Scrambled(steer.site, strength=steer.strength, original=steer, seed=one) for one in seeds]
