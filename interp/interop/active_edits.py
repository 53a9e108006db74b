"""Checks combinations of edits inside another library's run, where `model.edits` is empty."""

from collections.abc import Sequence

from interp.engine.hooks.hook import Hook
from interp.errors import InterpError


def refuse_edges_with_other_edits(site_hooks: Sequence[Hook]) -> None:
    """Ablated edges are exact only beside some other edits, which their `router` would otherwise check."""
    routers = {id(getattr(site_hook.edit, "router", None)) for site_hook in site_hooks}
    if len(routers) > 1:
        raise InterpError("Outside `model.edit`, a set of ablated edges cannot be combined with other edits.")
