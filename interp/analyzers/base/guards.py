"""Checks that several analyzers make of a model before they use it."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from interp.engine import Model, load, without_adapters
from interp.errors import InterpError

WITHOUT_ADAPTERS = "without-adapters"
"""In place of another version's name: the model itself, with its PEFT adapters off."""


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


def other_version(model: Model, other: Any, setting: str) -> Model:
    """A setting that names another version of the model, such as its base: anything that `load` takes."""
    if isinstance(other, str) and other == WITHOUT_ADAPTERS:
        return without_adapters(model)
    if isinstance(other, str | os.PathLike):
        other = load(other, device=model.device, dtype=model.dtype, compute=model.compute, bos=model.vocabulary.bos)
    found = load(other)
    if found.tokenizer is None and model.tokenizer is not None:
        found = copy.copy(found)
        found.tokenizer = model.tokenizer
    sizes = [(one.n_layers, one.d_model, one.vocabulary.size) for one in (model, found)]
    if sizes[0] != sizes[1]:
        raise InterpError(
            f"`{setting}` must be another version of {model.name}, with its layers, width and vocabulary {sizes[0]}. "
            f"{found.name} has {sizes[1]}."
        )
    if None not in (model.tokenizer, found.tokenizer) and model.tokenizer is not found.tokenizer:
        theirs = found.tokenizer.get_vocab()
        if any(theirs.get(token, number) != number for token, number in model.tokenizer.get_vocab().items()):
            raise InterpError(f"{found.name} numbers its tokens differently from {model.name}.")
    return found
