"""The KV cache of our own decoding: shared by prompts that repeat or begin one another, and grown in place."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from interp.engine.runtime.feed import PADDING
from interp.engine.runtime.transfers import upload

_WORTH_SHARING = 0.75
"""At most this share of the batch's tokens may be left to compute."""
_SPARE = 32
"""Tokens by which a cache grows at once."""


def longest_versions(prompts: Sequence[list[int]]) -> list[int] | None:
    """For each prompt, the index of one that begins with it and that no other continues. None if little is shared."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__, reverse=True)
    parents, parent = [0] * len(prompts), order[0]
    for index in order:  # in this order a prompt comes straight after those that continue it
        parent = parent if prompts[parent][: len(prompts[index])] == prompts[index] else index
        parents[index] = parent
    width = max(map(len, prompts))
    return parents if width > 1 and len(set(parents)) <= _WORTH_SHARING * len(prompts) else None


def spread_cache(held: Any, sources: Sequence[int], dropped: Sequence[int], width: int) -> bool:
    """Gives row `i` the keys and values of row `sources[i]` without its last `dropped[i]`, padded on the left.

    False, with nothing changed, for a cache that holds anything but every token's keys and values.
    """
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    layers = getattr(held, "layers", ())
    plain = (type(one) in (DynamicLayer, DynamicSlidingWindowLayer) and one.keys is not None for one in layers)
    if not layers or not all(plain) or any(layer.keys.shape[2] != width for layer in layers):
        return False
    rows, columns = torch.tensor(sources)[:, None], (torch.arange(width) - torch.tensor(dropped)[:, None]).clamp(min=0)
    for layer in layers:
        index = upload(rows, layer.keys.device), slice(None), upload(columns, layer.keys.device)
        layer.keys, layer.values = (one[index].transpose(1, 2) for one in (layer.keys, layer.values))
    return True


def growing_in_place(held: Any) -> Any:
    """transformers copies all of a layer's keys and values to add a token, which takes a fifth of a CPU's step."""
    growing = _growing_layer()
    for layer in getattr(held, "layers", ()):
        if type(layer) is growing.__base__ and getattr(layer, "keys", None) is not None and layer.keys.ndim == 4:
            layer.__class__ = growing
    return held


def without_padding(held: Any, ids: Tensor) -> Tensor:
    """Drops the first columns of the ids and of the cache, where only rows that have left had tokens."""
    layers, start = getattr(held, "layers", ()), int((ids != PADDING).any(0).int().argmax())
    if not (start and layers and all(type(layer) is _growing_layer() for layer in layers)):
        return ids
    for layer in layers:
        layer.keys, layer.values = layer.keys[:, :, start:], layer.values[:, :, start:]
    return ids[:, start:]


@cache
def _growing_layer() -> Any:
    from transformers.cache_utils import DynamicLayer

    class GrowingLayer(DynamicLayer):
        """`keys` and `values` are the first columns of larger tensors, unless they have been replaced since."""

        only_appends = True
        """Like its parent, so an attention edit's `CacheTakeover` may stand in for `update`."""

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            own: Any = vars(self)
            rooms = own.setdefault("rooms", {})
            for name, new in (("keys", key_states), ("values", value_states)):
                old, (room, view) = own[name], rooms.get(name, (None, None))
                end = old.shape[2] + new.shape[2]
                if view is not old or room.shape[2] < end:
                    room = old.new_empty(*old.shape[:2], end + _SPARE, old.shape[3], dtype=torch.result_type(old, new))
                    room[:, :, : old.shape[2]] = old
                room[:, :, old.shape[2] : end] = new
                own[name] = room[:, :, :end]
                rooms[name] = room, own[name]
            return own["keys"], own["values"]

    return GrowingLayer
