"""Fills a batch's KV cache from one pass over its longest prompts, where the others repeat them or begin them."""

from collections.abc import Sequence
from typing import Any

import torch

from interp.engine.runtime.transfers import upload

_WORTH_SHARING = 0.75
"""At most this share of the batch's tokens may be left to compute."""


def longest_versions(prompts: Sequence[list[int]]) -> list[int] | None:
    """For each prompt, the index of one that begins with it and that no other continues. None if little is shared."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__, reverse=True)
    parents, parent = [0] * len(prompts), order[0]
    for index in order:  # in this order a prompt comes straight after those that continue it
        parent = parent if prompts[parent][: len(prompts[index])] == prompts[index] else index
        parents[index] = parent
    width = max(map(len, prompts))
    return parents if width > 1 and len(set(parents)) <= _WORTH_SHARING * len(prompts) else None


def spread_cache(cache: Any, sources: Sequence[int], dropped: Sequence[int], width: int) -> bool:
    """Gives row `i` the keys and values of row `sources[i]` without its last `dropped[i]`, padded on the left.

    False, with nothing changed, for a cache that holds anything but every token's keys and values.
    """
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    layers = getattr(cache, "layers", ())
    plain = (type(one) in (DynamicLayer, DynamicSlidingWindowLayer) and one.keys is not None for one in layers)
    if not layers or not all(plain) or any(layer.keys.shape[2] != width for layer in layers):
        return False
    rows, columns = torch.tensor(sources)[:, None], (torch.arange(width) - torch.tensor(dropped)[:, None]).clamp(min=0)
    for layer in layers:
        index = upload(rows, layer.keys.device), slice(None), upload(columns, layer.keys.device)
        layer.keys, layer.values = (held[index].transpose(1, 2) for held in (layer.keys, layer.values))
    return True
