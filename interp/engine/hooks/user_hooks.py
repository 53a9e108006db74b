"""Finds hooks that are not interp's: the user's own, and those with which transformers collects outputs."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Hooks = OrderedDict[int, Callable[..., Any]]
_BRIDGE = "transformer_lens.model_bridge.generalized_components"
"""The hooks that a bridge keeps for itself, as opposed to those added through its hook points."""


def user_hooks(module: nn.Module) -> dict[int, nn.Module]:
    """The id of each forward hook of the user's, with the submodule that it is on."""
    return {
        key: part
        for part in module.modules()
        for hooks in (part._forward_hooks, part._forward_pre_hooks)
        for key, hook in hooks.items()
        if _package(hook) not in ("interp", "transformers") and not _home(hook).startswith(_BRIDGE)
    }


@contextmanager
def without_hooks(module: nn.Module) -> Iterator[None]:
    """Sets every forward hook on the module and its parts aside, for the length of the block."""
    names = ("_forward_hooks", "_forward_pre_hooks")
    held = [(part, name, hooks) for part in module.modules() for name in names if (hooks := vars(part)[name])]
    try:
        for part, name, _ in held:
            vars(part)[name] = OrderedDict()
        yield
    finally:
        for part, name, hooks in held:
            vars(part)[name] = hooks


def replaced_forwards(module: nn.Module) -> tuple[int, ...]:
    """Changes when a submodule, or its class, is given another `forward`."""
    return tuple(id(vars(part).get("forward", type(part).forward)) for part in module.modules())


def let_collectors_run_last(hooks: Hooks) -> None:
    """Move transformers' output hooks after ours, so that `output_hidden_states` shows our edits."""
    if all(_package(hook) in ("interp", "transformers") for hook in hooks.values()):
        for key in [key for key, hook in hooks.items() if _package(hook) == "transformers"]:
            hooks.move_to_end(key)


def _package(hook: Any) -> str:
    return _home(hook).partition(".")[0]


def _home(hook: Any) -> str:
    return str(getattr(hook, "__module__", None))
