"""Runs an analyzer under one memory budget, and again with smaller steps if memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

from interp.analyzers.base.resuming import depends_on, resumable_call
from interp.engine import Budget, Model, is_out_of_memory, memory_limit, release_memory, spending

Outcome = TypeVar("Outcome")


def within_budget(work: Callable[[], Outcome], model: Model | None) -> Outcome:
    """A resumed run must divide its work as the first did. An accelerator's steps follow its free memory, so there
    the budget is itself a step."""
    device = torch.device("cpu") if model is None else model.device

    def measured(limit: float) -> Budget:
        return Budget.of(device)

    budget = Budget.of(device) if device.type == "cpu" else resumable_call(measured, memory_limit())
    while True:
        depends_on(budget.step)
        try:
            with spending(budget):
                return work()
        except Exception as error:
            if not (budget.granted and is_out_of_memory(error)):
                raise
        release_memory()  # here the traceback no longer holds the failed attempt's tensors
        budget = budget.halved()
