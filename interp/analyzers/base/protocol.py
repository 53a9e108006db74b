"""The protocols that every analyzer follows, built in or not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from interp.analyzers.base.result import Result
from interp.engine import Model, Prompt

if TYPE_CHECKING:
    from interp.analyzers.base.artifact import Artifact
    from interp.analyzers.base.data import Data


@runtime_checkable
class Analyzer(Protocol):
    """A frozen dataclass of settings with a `run` that ends in `return Result.of(self, model, prompts, ...)`.

    The first line of its docstring is what `interp list` shows. It may set two class variables: `name`,
    and `result_type`, the subclass of `Result` that its saved results reopen as.
    """

    def run(self, model: Model, prompts: Sequence[Prompt]) -> Result: ...


@runtime_checkable
class Fitter(Protocol):
    """A frozen dataclass of settings with a `fit` that ends in `return Artifact.of(self, model, ...)`.

    `model` is None when the data are a store and no model was given. The class variable `artifact_type` names the
    subclass of `Artifact` that its saved artifacts reopen as. One class may have both `run` and `fit`.
    """

    def fit(self, model: Model | None, data: "Data") -> "Artifact": ...
