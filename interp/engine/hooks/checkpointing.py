"""Gradient checkpointing runs layers again during `backward`, when other hooks may be attached, or none.

So a layer with a hook of ours inside it is not checkpointed, and our hooks never act during `backward`.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from interp.engine.architecture.architecture import Architecture
from interp.engine.sites import Site

_FUNCTION = "_gradient_checkpointing_func"
_RECOMPUTING = {torch.utils.checkpoint.__file__, torch.autograd.function.__file__}
"""Other libraries' checkpoints are autograd functions."""


@contextmanager
def not_checkpointed(architecture: Architecture, sites: Iterable[Site]) -> Iterator[None]:
    """Within the block, transformers calls the layers around these sites directly. The others stay checkpointed."""
    layers = [part for part in architecture.module.modules() if _FUNCTION in vars(part)]
    hooked = [_hooked_part(architecture, site) for site in sites] if layers else []
    functions = {}
    for layer in layers:
        inside = set(layer.modules())
        if any(part in inside and (within or part is not layer) for part, within in hooked):
            functions[layer], vars(layer)[_FUNCTION] = vars(layer)[_FUNCTION], _call
    try:
        yield
    finally:
        for layer, function in functions.items():
            vars(layer)[_FUNCTION] = function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Whether the code that is running was called by a checkpoint, and so will run again."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename not in _RECOMPUTING:
        frame = frame.f_back
    return frame is not None


def _hooked_part(architecture: Architecture, site: Site) -> tuple[Any, bool]:
    """A site's module, and whether the site is within its `forward`. A module's own hooks run around that."""
    if site.layer is None:
        return (architecture.submodule(site.path) if site.path else None), False
    return architecture.blocks[site.layer], site.kind not in ("resid_pre", "resid_post")


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
