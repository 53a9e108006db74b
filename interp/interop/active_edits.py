"""Inside another library's run, `model.edits` is empty, so an edit cannot look there for others."""

from collections.abc import Sequence

from interp.engine.hooks.hook import Hook
from interp.errors import InterpError


def refuse_edges_with_other_edits(listeners: Sequence[Hook]) -> None:
    """Ablated edges are exact only beside some other edits, which their `router` would otherwise check."""
    routers = {id(getattr(listener.edit, "router", None)) for listener in listeners}
    if len(routers) > 1:
        raise InterpError("Outside `model.edit`, a set of ablated edges cannot be combined with other edits.")
