"""Reaches tensors that no submodule returns, by seeing the torch functions that one module's `forward` calls."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Intercept = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Is given a function's name, the function and its arguments, and calls it."""


class Interception:
    """Until `remove`, each call of the module runs under a fresh `new_intercept()`."""

    def __init__(self, module: nn.Module, new_intercept: Callable[[], Intercept]) -> None:
        self._module, self._own, inner = module, vars(module).get("forward"), module.forward

        # Not a pair of hooks, of which the second is skipped when a pass ends early.
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _Intercepting(new_intercept()):
                return inner(*args, **kwargs)

        vars(module)["forward"] = forward

    def remove(self) -> None:
        del vars(self._module)["forward"]
        if self._own is not None:
            vars(self._module)["forward"] = self._own


class _Intercepting(TorchFunctionMode):
    def __init__(self, intercept: Intercept) -> None:
        self._intercept = intercept

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._intercept(getattr(func, "__name__", ""), func, args, kwargs or {})
