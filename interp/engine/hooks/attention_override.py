"""Overrides one attention module's kernel with a function of ours, through transformers' `AttentionInterface`.

Only that module's view of the configuration changes. The model therefore builds the mask for its own kernel
as usual, other layers are untouched, and no mask function has to be registered.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from interp.engine.architecture.architecture import Architecture

_NAME = "interp"


class InterfaceOverride:
    """Until `remove`, the module calls `attend(query, key, value, mask, **options)` instead of its kernel."""

    def __init__(self, module: Any, attend: Callable[..., Any]) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, _dispatch)
        self._module = module
        self._config: Any = module.config
        module.config = _OverriddenConfig(self._config, attend)

    @property
    def implementation(self) -> str:
        """The name of the model's own kernel."""
        return self._config._attn_implementation

    def kernel(self, name: str, *args: Any, **options: Any) -> Any:
        """Call one of transformers' kernels as the module would have."""
        from transformers import AttentionInterface

        homes = (sys.modules[cls.__module__] for cls in type(self._module).__mro__)
        eager = next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)
        overridden, self._module.config = self._module.config, self._config  # flash kernels look themselves up
        try:
            return AttentionInterface().get_interface(name, eager)(self._module, *args, **options)
        finally:
            self._module.config = overridden

    def remove(self) -> None:
        self._module.config = self._config


class MethodOverride:
    """The override for an older attention module, which calls a method of its own with heads before positions."""

    implementation = "eager"

    def __init__(self, module: Any, name: str, attend: Callable[..., Any]) -> None:
        def method(*args: Any) -> tuple[Tensor, Tensor | None]:
            z, pattern = attend(*args)
            return z.transpose(1, 2), pattern

        self._module, self._name, self._own = module, name, getattr(module, name)
        vars(module)[name] = method

    def kernel(self, name: str, *args: Any, **options: Any) -> Any:
        z, pattern = self._own(*args)
        return z.transpose(1, 2), pattern

    def remove(self) -> None:
        del vars(self._module)[self._name]


AttentionOverride = InterfaceOverride | MethodOverride


def override_attention(architecture: Architecture, layer: int, attend: Callable[..., Any]) -> AttentionOverride:
    block = architecture.layers[layer]
    module, method = architecture.part(block.attn, layer), block.attn_method
    return InterfaceOverride(module, attend) if method is None else MethodOverride(module, method, attend)


class _OverriddenConfig:
    """A configuration that differs from the model's only in the attention function it names."""

    _attn_implementation = _NAME

    def __init__(self, config: Any, attend: Callable[..., Any]) -> None:
        self.config, self.attend = config, attend

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "config"), name)


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return module.config.attend(query, key, value, attention_mask, **options)
