"""The shape of every analyzer, built in or not."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from interp.analyzers.result import Result
from interp.engine import Model, Prompt


@runtime_checkable
class Analyzer(Protocol):
    """A frozen dataclass of settings with a `run` that ends in `return Result.of(self, model, prompts, ...)`.

    The first line of its docstring is what `interp list` shows. It may set two class variables: `name`,
    and `result_type`, the subclass of `Result` that its saved results reopen as.
    """

    def run(self, model: Model, prompts: Sequence[Prompt]) -> Result: ...
