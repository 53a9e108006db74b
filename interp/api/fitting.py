"""`interp.fit`."""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.budgeted import within_budget
from interp.analyzers.base.data import Data
from interp.analyzers.base.protocol import Fitter
from interp.analyzers.base.registry import find_analyzer, name_of
from interp.analyzers.base.settings import configure
from interp.engine import Model, load
from interp.errors import InterpError


def fit(
    model: Any, data: Any, analyzer: str | Fitter, *, columns: Mapping[str, str] | None = None, **settings: Any
) -> Artifact:
    """`interp.fit(model, "labelled.csv", "probe", pool="mean")` fits an analyzer, given by name or as an object.

    `data` is a file, a table or a store of activations, for which `model` may be None.
    `columns={"text": "sentence"}` says which column is which. Further keywords are the analyzer's settings.
    """
    if isinstance(data, Model) or not (isinstance(analyzer, str) or is_dataclass(analyzer) or hasattr(analyzer, "fit")):
        raise InterpError("The order is interp.fit(model, data, analyzer), with an analyzer such as 'probe'.")
    chosen = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    name = analyzer if isinstance(analyzer, str) else name_of(chosen)
    configured = configure(check_fitter(chosen, name), name, settings)
    handle = None if model is None else load(model)
    rows = Data(data, columns, getattr(handle, "modality", "text"))
    artifact = within_budget(lambda: configured.fit(handle, rows), handle)
    if not isinstance(artifact, Artifact):
        raise InterpError(
            f"{name}.fit returned a {type(artifact).__name__}. End it with "
            "`return interp.Artifact.of(self, model, ...)`."
        )
    return replace(artifact, analyzer=name) if isinstance(analyzer, str) else artifact


def check_fitter(analyzer: Any, name: str) -> Any:
    if isinstance(analyzer, Artifact):
        raise InterpError(f"This {name} artifact is fitted already. To fit another, give the name {name!r}.")
    if not callable(getattr(analyzer, "fit", None)):
        advice = " Use it with `interp trace`." if hasattr(analyzer, "run") else ""
        raise InterpError(f"{name} has nothing to fit: it has no method `fit(model, data)`.{advice}")
    return analyzer
