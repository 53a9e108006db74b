"""Edits: plain values that say how to change a site, and where."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from interp.engine.edits.operands import broadcast_to_site, refuse_headless, refuse_misaligned, refuse_padding
from interp.engine.hooks.kv_cache import KVCache
from interp.engine.positions import At, checked_at
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.transfers import upload
from interp.engine.sites import BRANCHES, MAPS, Site
from interp.errors import InterpError

_HEADS = "To ablate some heads, write Ablate('z.7', heads=[4, 5])."


@dataclass(frozen=True, eq=False, repr=False)
class Edit(ABC):
    """`with model.edit(Add("resid_post.6", vector, at=-1)):` changes a site for the length of the block.

    To write a new kind, subclass this and define `change`. The engine keeps the result only at the
    heads and tokens that the edit names.
    """

    site: str | Site
    """A name, or a pattern such as `resid_post.*`."""
    _: KW_ONLY
    at: At | None = None
    """Positions or spans. Negative ones count from the end of the prompt, also while generating."""
    heads: Sequence[int] | None = None
    """Some of the site's heads, experts or neurons."""
    tokens: Literal["all", "prompt", "generated"] = "all"

    keeps_state: ClassVar[bool] = False
    """Set by edits that remember earlier passes, row by row. They refuse beam search."""
    allows_padding: ClassVar[bool] = True
    """When false, the engine batches only prompts of equal length."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", checked_at(self.at))
        if self.heads is not None:
            heads = checked_at(self.heads)
            object.__setattr__(self, "heads", [heads] if isinstance(heads, int | str) else heads)
        if not all(isinstance(head, int) for head in self.heads or ()):
            raise InterpError(f"`heads` are numbers, not {self.heads!r}.")
        if self.tokens not in ("all", "prompt", "generated"):
            raise InterpError(f"`tokens` is 'all', 'prompt' or 'generated', not {self.tokens!r}.")

    @abstractmethod
    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        """The new `[batch, column, ...]`, of which the `chosen` `[batch, column]` are kept. Not in place."""

    def __repr__(self) -> str:
        shown = [repr(self.site)]
        for field in sorted(fields(self)[1:], key=lambda field: bool(field.kw_only)):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                shown.append(f"{field.name}={value.item() if value.ndim == 0 else list(value.shape)}")
            elif value != field.default:
                shown.append(f"{field.name}={getattr(value, '__name__', None) or repr(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class Add(Edit):
    """`Add("resid_post.6", vector, scale=4.0)` steers. The vector has any shape that `Replace` takes."""

    vector: Tensor
    scale: float | Tensor = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "vector", _numbers(self, "vector"))
        if _numbers(self, "scale").ndim:
            raise InterpError("The `scale` of Add is one number; for one per prompt, scale a [prompt, d] vector.")

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        vector = self.vector
        refuse_headless(vector, value, site, feed, self.heads)
        if vector.ndim == value.ndim and vector.shape[:2] == (1, 1) and site.kind not in MAPS:
            vector = vector[0, 0]  # written to broadcast, as for a hand-made hook
        return value + broadcast_to_site(vector * self.scale, value, site, feed, chosen, self.at)


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Edit):
    """`Replace("z.9.6", corrupt_acts)` patches.

    The value is a capture, or a tensor: a number, one token's activation, or one per prompt
    `[prompt, ...]`, or one per prompt and position `[prompt, position, ...]`.
    """

    value: Tensor | Activations

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.value, Activations):
            object.__setattr__(self, "value", _numbers(self, "value"))

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if isinstance(self.value, Tensor):
            refuse_headless(self.value, value, site, feed, self.heads)
            laid = broadcast_to_site(self.value, value, site, feed, chosen, self.at)
            refuse_padding(self.value, laid, site, chosen)
            return laid
        refuse_misaligned(self.value, site, feed, self.at)
        slots = None if self.value.at is None else self.at
        return broadcast_to_site(self.value[str(site)], value, site, feed, chosen, slots)


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(Edit):
    """`Ablate("z.9.6")` zeroes a site; `Ablate("resid_post.6", direction)` projects out `[d]` or `[k, d]`."""

    direction: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction is None:
            return
        direction = _numbers(self, "direction")
        if direction.ndim not in (1, 2) or not direction.any():
            raise InterpError(f"The `direction` of Ablate is a non-zero vector [d], or several as [k, d]. {_HEADS}")
        object.__setattr__(self, "direction", direction)

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if self.direction is None:
            return torch.zeros_like(value)
        if value.ndim < 3:
            raise InterpError(f"'{site}' is one number for each token, so it has no direction to project out.")
        if self.direction.shape[-1] != value.shape[-1] or site.kind in MAPS:
            raise InterpError(
                f"A direction of width {self.direction.shape[-1]} does not fit '{site}', "
                f"whose last axis is {'its keys' if site.kind in MAPS else value.shape[-1]}. {_HEADS}"
            )
        exact = torch.promote_types(value.dtype, torch.float32)
        inverse, directions = (upload(part, value.device) for part in self._projector(self.direction, exact))
        return (value - value.to(exact) @ inverse @ directions).to(value.dtype)

    def _projector(self, direction: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The directions `[k, d]` after their pseudo-inverse. An accelerator would be waited for at each SVD, so
        one direction needs none, and that of several is kept there until they change."""
        directions = torch.atleast_2d(direction).to(dtype)
        if len(directions) == 1:
            unit = directions / directions.abs().max()
            return unit.T / unit.square().sum(), unit
        if direction.is_cpu or direction.requires_grad or direction.is_inference():
            return torch.linalg.pinv(directions), directions
        if vars(self).get("_inverse", (None,))[0] != (state := (direction._version, dtype)):
            with torch.inference_mode(False):
                vars(self)["_inverse"] = state, torch.linalg.pinv(directions)
        return vars(self)["_inverse"][1], directions


@dataclass(frozen=True, eq=False, repr=False)
class Cap(Edit):
    """`Cap("resid_post.6", direction, 2.5)` keeps the component along a direction from exceeding a threshold."""

    direction: Tensor
    threshold: float
    """For the direction scaled to length 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        direction = _numbers(self, "direction")
        if direction.ndim != 1 or not direction.any() or _numbers(self, "threshold").ndim:
            raise InterpError("Cap takes one non-zero `direction` [d], and one number as its `threshold`.")
        object.__setattr__(self, "direction", direction)

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if value.ndim < 3 or site.kind in MAPS or len(self.direction) != value.shape[-1]:
            raise InterpError(f"A direction of width {len(self.direction)} does not fit '{site}'.")
        exact = torch.promote_types(value.dtype, torch.float32)
        unit = upload(self.direction, value.device, exact)
        unit = unit / unit.norm()
        return (value - (value.to(exact) @ unit - self.threshold).relu()[..., None] * unit).to(value.dtype)


@dataclass(frozen=True, eq=False)
class AblateEverywhere:
    """`with model.edit(AblateEverywhere(direction)):` keeps a direction out of the stream (Arditi et al. 2024).

    It is projected out of every block's input, of all that a block adds, and of the last block's output.
    """

    direction: Tensor

    def edits(self, model: Any) -> list[Ablate]:
        kinds = [kind for kind in ("resid_pre", *BRANCHES) if model.layers_with(kind)]
        return [Ablate(site, self.direction) for site in (*(f"{kind}.*" for kind in kinds), "resid_post.-1")]


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Edit):
    """`Apply("mlp_post.3", lambda x: x.clamp(max=1))` changes a site by any function.

    The function gets a copy of the pass's tensor, in a capture's axis order, and returns the new one or
    changes the copy. In interp's own calls that tensor is never padded, so `x[:, -1]` is a real token;
    with a cache it holds only the tokens being fed. Its rows are one batch of the prompts, not all of them.
    """

    function: Callable[[Tensor], Tensor | None]
    allows_padding: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise InterpError(f"Apply takes a function of the activation, not a {type(self.function).__name__}.")

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        heads_first = site.kind in MAPS and site.has_head_axis
        given = (value.transpose(1, 2) if heads_first else value).clone()
        result = self.function(given)
        if result is None and not given.is_inference() and not given._version:
            raise InterpError(f"The function at '{site}' returned nothing and changed nothing. Return the tensor.")
        result = given if result is None else result
        if not isinstance(result, Tensor) or result.shape != given.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InterpError(f"The function at '{site}' was given {list(given.shape)} and returned {got}.")
        return (result.transpose(1, 2) if heads_first else result).to(value)


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Edit):
    """The base of edits that compute a layer's `z` by another attention kernel, for all heads and tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at is not None or self.heads is not None or self.tokens != "all":
            raise InterpError(f"{type(self).__name__} replaces a whole layer's attention, so it cannot be narrowed.")

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        """Causal attention `[batch, query, head, d_head]` from `[batch, head, query or key, d_head]`.

        Queries and keys are rotated already. Keys and values have KV heads and include the cache;
        `feed.key_positions` tells which of them are padding.
        """

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        return value


@dataclass(frozen=True, eq=False, repr=False)
class CachedAttend(Attend):
    """An `Attend` that brings its own KV cache, in place of a dynamic one. Other passes still go to `attend`."""

    @abstractmethod
    def new_cache(self) -> KVCache:
        """An empty cache for one layer and batch."""

    @abstractmethod
    def append(
        self, cache: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed
    ) -> Tensor:
        """Like `attend`, but the keys and values are only the new tokens', and are to be added to the cache."""


def _numbers(edit: Edit, name: str) -> Tensor:
    given: Any = getattr(edit, name)
    try:
        tensor = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(
            f"The {name} of {type(edit).__name__} must be a tensor or numbers, not a {type(given).__name__}."
        ) from None
    if tensor.isnan().any():
        raise InterpError(f"The {name} of {type(edit).__name__} at {edit.site!r} contains NaN.")
    return tensor
