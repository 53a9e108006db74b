"""The base class of edits, captures and watches as they are attached to a site."""

from typing import Any

from jaxtyping import Int
from torch import Tensor

from interp.engine.hooks.calls import Pass
from interp.engine.runtime.feed import Feed
from interp.engine.sites import Site
from interp.errors import InterpError


class Hook:
    """A callback attached to one activation site."""

    edit: Any = None
    """The `Edit` that this hook applies, if it is not a reader."""
    writes = False
    """Whether it may return another tensor than the one it was shown."""
    attends = False
    """Whether its edit is an `Attend`, which stands in for the attention kernel."""
    brings_cache = False
    """Whether that edit is a `CachedAttend`, which also holds the layer's keys and values."""
    keeps_state = False
    """Whether it relies on row i of one pass continuing row i of the last, which beam search breaks."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        """Return the site's tensor `[batch, column, ...]`, changed or not. Without a feed its axes are not tokens."""
        return value

    def visit_whole(self, value: Tensor, rows: Feed) -> Tensor:
        """Like `visit`, for a tensor without a position axis. `rows` maps its first axis to prompts."""
        return self.visit(value, None)

    def columns(self, feed: Feed) -> Int[Tensor, "batch chosen"] | None:
        """The columns that this hook needs, so that attention can skip the others; None for all."""
        return None

    def start(self, current: Pass) -> None:
        """Called at the start of each of the user's own passes."""

    def require_positions(self, current: Pass) -> None:
        if reason := current.call.positions_unknown:
            raise InterpError(
                f"{'A watch' if self.edit is None else repr(self.edit)} needs each token's position, which this call "
                f"does not show: {reason}. Feed one sequence to a row, from its start, inside the block."
            )
