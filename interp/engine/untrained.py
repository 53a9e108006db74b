"""A model's architecture with fresh weights: the control for what training added."""

import copy

import torch

from interp.engine.model import Model
from interp.errors import InterpError, first_line


def untrained_copy(model: Model, seed: int = 0) -> Model:
    """Initialised as transformers does before training, with the same tokenizer and processor, on `model.device`."""
    module = model.anatomy.module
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
        family=model.anatomy.known_family,
        bos=model.vocabulary.bos,
        name=f"{model.name}, untrained",
    )
