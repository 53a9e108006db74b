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
    from interp.analyzers import Analyzer, Result
    from interp.analyzers.edges import AblateEdges, Circuit
    from interp.api import open, prompts, task, trace
    from interp.engine import (
        Ablate,
        Activations,
        Add,
        Apply,
        Edit,
        Family,
        Generation,
        Model,
        Prompt,
        Replace,
        load,
    )

__all__ = [
    "Ablate",
    "AblateEdges",
    "Activations",
    "Add",
    "Analyzer",
    "Apply",
    "Circuit",
    "Edit",
    "Family",
    "Generation",
    "InterpError",
    "InterpWarning",
    "Model",
    "Prompt",
    "Replace",
    "Result",
    "load",
    "open",
    "prompts",
    "task",
    "trace",
]

_HOMES = {
    "AblateEdges": "analyzers.edges",
    "Circuit": "analyzers.edges",
    "Analyzer": "analyzers",
    "Result": "analyzers",
} | dict.fromkeys(("open", "prompts", "task", "trace"), "api")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'interp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"interp.{_HOMES.get(name, 'engine')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
