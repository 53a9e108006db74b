"""One verb of an analyzer with its inputs, and the ways in which it is disturbed."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.data import Data
from interp.analyzers.base.result import Result
from interp.engine import Model
from interp.errors import InterpWarning


class Fault(Exception):
    """What an analyzer did wrong, and how to put it right."""


@dataclass(frozen=True)
class ConformanceCase:
    """One verb of an analyzer, with the model and inputs that it is checked on."""

    analyzer: Any
    verb: Literal["run", "fit"]
    model: Model
    inputs: Any
    fitter: Any = None
    """What fitted `analyzer`, if that is an artifact. Its results are saved under the fitter's name."""

    @cached_property
    def outcome(self) -> Any:
        """The `Result` or `Artifact` of an undisturbed call."""
        return self.call()

    def call(self, model: Model | None = None, inputs: Any = None, global_seed: int = 0) -> Any:
        model, inputs = model or self.model, self.inputs if inputs is None else inputs
        given = list(inputs) if self.verb == "run" else Data(inputs, modality=model.modality)
        with _seeded(global_seed), warnings.catch_warnings():
            warnings.simplefilter("ignore", InterpWarning)  # a random model gives cause for many
            outcome = getattr(self.analyzer, self.verb)(model, given)
        kind = Result if self.verb == "run" else Artifact
        if not isinstance(outcome, kind):
            raise Fault(f"It returned a {type(outcome).__name__}. End it with `interp.{kind.__name__}.of(self, ...)`.")
        return outcome


def findings(outcome: Result | Artifact) -> dict[str, Any]:
    """What was found, without the record of how."""
    if isinstance(outcome, Result):
        return outcome.data
    tensors = {name: (str(tensor.dtype), repr(tensor.tolist())) for name, tensor in outcome.tensors.items()}
    return {**outcome.metrics, **outcome.data, **tensors}


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    return next((key for key in {**ours, **theirs} if ours.get(key, ...) != theirs.get(key, ...)), None)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng():
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
