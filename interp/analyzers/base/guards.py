"""Checks that several analyzers make of a model before they use it."""

from collections.abc import Mapping
from typing import Any

from interp.engine import Model
from interp.errors import InterpError


def refuse_edits(model: Model, name: str) -> None:
    if model.edits:
        raise InterpError(
            f"{name} takes apart the model's own computation, so it cannot run with {model.edits[0]!r} active. "
            "Run it outside the `with model.edit(...)` block."
        )


def refuse_other_model(recorded: Mapping[str, Any] | None, model: Model, remedy: str) -> None:
    """For a circuit whose result names another model. One hub model has several names, so a revision counts too."""
    ours = model.describe()
    if recorded and not any(ours[key] and recorded.get(key) == ours[key] for key in ("name", "revision")):
        raise InterpError(
            f"The circuit was found on the model {recorded.get('name')!r}, not on {ours['name']!r}. {remedy}"
        )
