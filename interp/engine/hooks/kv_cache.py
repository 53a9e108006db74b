"""Lets an attention edit keep its layer's keys and values in memory of its own, so that a step copies none.

transformers' dynamic cache concatenates at every token. While the edited module runs, that layer's `update` is ours.
The layer stays what it was: its `keys` and `values` are views of the edit's memory, and remain valid after the block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from interp.errors import InterpError


class KVCache(Protocol):
    """One layer's keys and values, as `[batch, kv_head, key, d_head]`. Appending leaves earlier views as they were."""

    @property
    def length(self) -> int: ...

    @property
    def keys(self) -> Tensor | None: ...

    @property
    def values(self) -> Tensor | None: ...

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...


class _Held(NamedTuple):
    """A cache, and the views of it that transformers' layer was left with."""

    cache: KVCache
    keys: Tensor | None
    values: Tensor | None


class Pending(NamedTuple):
    """New keys and values that the edit is to append as it attends."""

    layer: Any
    cache: KVCache
    keys: Tensor
    values: Tensor


class CacheTakeover:
    """Until `remove`, one attention module's keys and values go to a cache made by `new_cache`.

    With `defers`, appending is left to the edit, which can fuse it with attention. The module is then handed only the
    new tokens, so this waits until it has been seen to pass its keys on untouched, or there are no earlier ones.
    """

    def __init__(self, attention: nn.Module, new_cache: Callable[[], KVCache], defers: bool) -> None:
        from transformers import Cache, DynamicLayer

        self._cache_type, self._layer_type = Cache, DynamicLayer
        self._new_cache, self._defers, self._passes_on = new_cache, defers, False
        self._held: WeakKeyDictionary[Any, _Held] = WeakKeyDictionary()
        self._layer: Any = None
        self._pending: Pending | None = None
        self._returned: tuple[Tensor, Tensor] | None = None
        self._handles = [
            attention.register_forward_pre_hook(self._take, with_kwargs=True),
            attention.register_forward_hook(self._give_back, always_call=True),
        ]

    def remove(self) -> None:
        self._give_back()
        for handle in self._handles:
            handle.remove()

    def pending(self, keys: Tensor, values: Tensor) -> Pending | None:
        """Given what reached the attention kernel: what the edit has to append, or None if these are all the keys."""
        pending, returned, self._pending, self._returned = self._pending, self._returned, None, None
        if returned is None:
            return None
        self._passes_on = keys is returned[0] and values is returned[1]
        if pending is None or self._passes_on:
            return pending
        if pending.cache.length:
            raise InterpError("This attention module changed its cached keys in one step, though not in earlier ones.")
        pending.cache.append(pending.keys, pending.values)
        self.show(pending.layer, pending.cache)
        return None

    def show(self, layer: Any, cache: KVCache) -> None:
        """Brings transformers' layer up to date with the cache."""
        held = self._held[layer] = _Held(cache, cache.keys, cache.values)
        layer.keys, layer.values = held.keys, held.values

    def _take(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._give_back()
        cache = next((one for one in (*kwargs.values(), *args) if isinstance(one, self._cache_type)), None)
        index = getattr(attention, "layer_idx", None)
        layers = getattr(cache, "layers", ())
        if index is None or index >= len(layers) or torch.is_grad_enabled() or getattr(cache, "offloading", False):
            return
        plain = type(layer := layers[index]) is self._layer_type or getattr(layer, "only_appends", False)
        if plain and "update" not in vars(layer):
            self._layer, layer.update = layer, partial(self._update, layer)

    def _give_back(self, *_: Any) -> None:
        if self._layer is not None:
            del self._layer.update
        self._layer = self._pending = self._returned = None

    def _update(self, layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        earlier = layer.keys if layer.get_seq_length() else keys
        if keys.shape != values.shape or not keys.dtype == values.dtype == earlier.dtype:
            return type(layer).update(layer, keys, values, *args, **kwargs)
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        cache = self._cache_of(layer)
        if self._defers and (not cache.length or (self._passes_on and keys.shape[2] == 1)):
            self._pending, self._returned = Pending(layer, cache, keys, values), (keys, values)
        else:
            self._returned = cache.append(keys, values)
            self.show(layer, cache)
        return self._returned

    def _cache_of(self, layer: Any) -> KVCache:
        """A layer that was cropped, reordered or filled elsewhere is copied into a new one."""
        held, length = self._held.get(layer), layer.get_seq_length()
        if held and held.keys is layer.keys and held.values is layer.values and held.cache.length == length:
            return held.cache
        cache = self._new_cache()
        if length:
            cache.append(layer.keys, layer.values)
        return cache
