"""An untrained copy of a model, as a control."""

import copy

import torch

from interp.engine.model import Model
from interp.errors import InterpError, first_line


def untrained_copy(model: Model, seed: int = 0) -> Model:
    """The model with fresh weights, as transformers initialises them: the control for what training added."""
    module = model.architecture.module
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            fresh = type(module)._from_config(copy.deepcopy(module.config))  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError) as error:
        raise InterpError(
            f"No untrained copy of {model.name} can be built from its configuration ({first_line(error)})."
        ) from error
    return Model(
        fresh.to(model.device, model.dtype).eval(),
        tokenizer=model.tokenizer,
        processor=model.processor,
        family=None if model.architecture.inferred else model.architecture.known_family,
        bos=model.vocabulary.bos,
        name=f"{model.name}, untrained",
    )
