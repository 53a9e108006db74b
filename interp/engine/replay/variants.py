"""The patches of a replay, and the components that it holds at their unpatched outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Bool
from torch import Tensor

from interp.engine.sites import INSIDE_MLP, PROJECTED, Site
from interp.errors import InterpError

STEPS = {
    "resid_pre": 0,
    **dict.fromkeys(("attn_in", *PROJECTED, "scores"), 1),
    "z": 2,
    "attn_out": 3,
    "resid_mid": 4,
    "mlp_in": 5,
    **dict.fromkeys(INSIDE_MLP, 6),
    "mlp_out": 7,
    "resid_post": 8,
}
"""The order, within a block, of the kinds of site at which a replay can share work."""
_INSIDE = {"attention": ("attn_in", *PROJECTED, "rot_q", "rot_k", "scores"), "mlp": ("mlp_in", *INSIDE_MLP)}


def stage(site: Site) -> tuple[int, int]:
    """A key that sorts sites in the order of the forward pass."""
    assert site.layer is not None
    return site.layer, STEPS[site.kind]


@dataclass(frozen=True, eq=False)
class Patch:
    """Put `values` in at `site`, at the tokens `where` is true. Both are laid out like a capture of the prompts."""

    site: Site
    values: Tensor
    where: Bool[Tensor, "prompt position"]


@dataclass(frozen=True, eq=False)
class Knockout(Patch):
    """At a layer's `scores`: the tokens `where` is true may not attend to those at which `values` is."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One rerun of all the prompts. A `frozen` kind of component keeps its unpatched output unless it is patched."""

    patches: Sequence[Patch] = ()
    frozen: tuple[Literal["attention", "mlp"], ...] = ()

    def __post_init__(self) -> None:
        for patch in self.patches:
            for component in self.frozen:
                if patch.site.kind in _INSIDE[component]:
                    raise InterpError(f"A patch at '{patch.site}' can have no effect while {component} is frozen.")
