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


def require_plain_blocks(model: Model, name: str) -> None:
    """For an analysis that takes every block to be as many heads and one MLP."""
    weights = model.weights
    for layer, attention in enumerate(weights.attention_layers()):
        if attention is None or (reason := weights.why_not("q", layer) or weights.why_not("mlp_out", layer)):
            raise InterpError(
                f"{name} needs attention heads and an MLP in every block, and layer {layer} of {model.name} differs: "
                f"{weights.why_not('z', layer) if attention is None else reason}."
            )
        if (
            attention.heads.queries != model.n_heads
            or weights.stream_scale(layer) != 1
            or model.layers_with("extra_out")
        ):
            raise InterpError(
                f"{name} needs blocks that only add as many heads and an MLP. Those of {model.name} do more."
            )


def refuse_other_model(recorded: Mapping[str, Any] | None, model: Model, remedy: str) -> None:
    """For a circuit whose result names another model. One hub model has several names, so a revision counts too."""
    ours = model.describe()
    if recorded and not any(ours[key] and recorded.get(key) == ours[key] for key in ("name", "revision")):
        raise InterpError(
            f"The circuit was found on the model {recorded.get('name')!r}, not on {ours['name']!r}. {remedy}"
        )
