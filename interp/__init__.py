"""Look inside neural networks.

    model = interp.load("gpt2")
    interp.trace(model, interp.Prompt("The capital of France is", answer=" Paris"), "acc")

Names are imported when first used, so that `import interp` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from interp.errors import InterpError, InterpWarning
from interp.version import __version__ as __version__

if TYPE_CHECKING:
    from interp.analyzers import Analyzer, Artifact, Data, Fitter, Result
    from interp.analyzers.acc import SignalEdit
    from interp.analyzers.conformance import check_analyzer
    from interp.analyzers.edges import AblateEdges, Circuit
    from interp.api.capturing import capture
    from interp.api.fitting import fit
    from interp.api.opening import open
    from interp.api.sequences import series
    from interp.api.tracing import prompts, task, trace
    from interp.engine import (
        Ablate,
        AblateEverywhere,
        Activations,
        Add,
        Apply,
        Audio,
        Cap,
        Edit,
        Family,
        Feed,
        Generation,
        Model,
        Prompt,
        Replace,
        Site,
        family,
        load,
        register_family,
    )
    from interp.interop.saes import attach_sae, train_sae
    from interp.store import Store

__all__ = [
    "Ablate",
    "AblateEdges",
    "AblateEverywhere",
    "Activations",
    "Add",
    "Analyzer",
    "Apply",
    "Artifact",
    "Audio",
    "Cap",
    "Circuit",
    "Data",
    "Edit",
    "Family",
    "Feed",
    "Fitter",
    "Generation",
    "InterpError",
    "InterpWarning",
    "Model",
    "Prompt",
    "Replace",
    "Result",
    "SignalEdit",
    "Site",
    "Store",
    "attach_sae",
    "capture",
    "check_analyzer",
    "family",
    "fit",
    "load",
    "open",
    "prompts",
    "register_family",
    "series",
    "task",
    "trace",
    "train_sae",
]

_HOMES = {
    "AblateEdges": "analyzers.edges",
    **dict.fromkeys(("Analyzer", "Artifact", "Data", "Fitter", "Result"), "analyzers"),
    "Circuit": "analyzers.edges",
    "SignalEdit": "analyzers.acc",
    "Store": "store",
    **dict.fromkeys(("attach_sae", "train_sae"), "interop.saes"),
    "capture": "api.capturing",
    "check_analyzer": "analyzers.conformance",
    "fit": "api.fitting",
    "open": "api.opening",
    "series": "api.sequences",
} | dict.fromkeys(("prompts", "task", "trace"), "api.tracing")
"""Every other name is the engine's."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'interp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"interp.{_HOMES.get(name, 'engine')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
