"""The training step that every analyzer uses, and its learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from interp.engine import Model
from interp.errors import InterpError


class GradientDescent:
    """`descent.step(loss)` is one update of an optimiser's weights. A loss that is not finite is refused.

    `schedule` gives each step's share of the learning rate, `clip` bounds the norm of all the gradients together, and
    `remedy` ends the refusal.
    """

    def __init__(
        self,
        optimiser: torch.optim.Optimizer,
        *,
        schedule: Callable[[int], float] | None = None,
        clip: float | None = None,
        remedy: str = "Lower `learning_rate`.",
    ) -> None:
        self.optimiser, self._clip, self._remedy = optimiser, clip, remedy
        self._weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        self._schedule = None if schedule is None else torch.optim.lr_scheduler.LambdaLR(optimiser, schedule)

    @property
    def state(self) -> list[Any]:
        """All that a step changes, for `resumable_loop`."""
        return [*self._weights, self.optimiser, *([] if self._schedule is None else [self._schedule])]

    def step(self, loss: Tensor) -> None:
        self.backward(loss)
        self.update()

    def backward(self, loss: Tensor) -> None:
        """The first half of a step, which changes no weight."""
        if not loss.isfinite():
            raise InterpError(f"Training diverged: the loss is no longer finite. {self._remedy}")
        self.optimiser.zero_grad()
        loss.backward()
        if self._clip is not None:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip)

    def update(self) -> None:
        self.optimiser.step()
        if self._schedule is not None:
            self._schedule.step()


def warm_cosine(step: int, warm: int, steps: int) -> float:
    """A share of the full rate: a line over the `warm` first steps, none of which is 0, and then a cosine."""
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * (step - warm) / max(steps - warm, 1))) / 2


def training_device(model: Model | None) -> torch.device:
    """The model's. For a store alone it is where `load` would put one: on CUDA, if there is any."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu") if model is None else model.device
