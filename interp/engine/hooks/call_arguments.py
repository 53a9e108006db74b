"""Reads from the arguments of a user's call how many tokens are cached, and which tokens are padding."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from interp.errors import InterpError


def parameter_names(module: nn.Module) -> list[str]:
    """Of its class's `forward`. nnsight puts one on the instance that takes `*args`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def as_id_list(ids: Any) -> list[int]:
    """A token id, several, or none, as configurations write them."""
    try:
        return [] if ids is None else torch.as_tensor(ids).reshape(-1).tolist()
    except (TypeError, ValueError):
        raise InterpError(f"Stop tokens are given as ids, not {ids!r}: `model.tokenizer.encode` finds them.") from None


def find_cache(fields: Any) -> Any:
    """The cache among a call's arguments or in its output, by whichever name this architecture gives it."""
    from transformers import Cache
    from transformers.generation.utils import ALL_CACHE_NAMES

    if isinstance(fields, Mapping):
        return next((fields[name] for name in ALL_CACHE_NAMES if fields.get(name) is not None), None)
    return next((part for part in fields if isinstance(part, Cache)), None) if isinstance(fields, tuple) else None


def cached_length(cache: Any) -> int | None:
    """None for a recurrent state that has seen tokens, since it does not count them."""
    if cache is None:
        return 0
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        if hasattr(cache, "seqlen_offset"):  # xLSTM's
            return int(cache.seqlen_offset)
        return 0 if hasattr(cache, "has_previous_state") and not cache.has_previous_state() else None


def real_tokens(
    mask: Any, rows: int, cached: int, columns: int, earlier: Bool[Tensor, "batch key"] | None
) -> Bool[Tensor, "batch key"]:
    """Which of the cached and the new tokens are not padding.

    `earlier` says so for the cached ones, if their passes were seen. A mask often leaves them out: a sliding window
    hides the oldest, and a recurrent layer is told of none.
    """
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next((one for one in mask.values() if one is not None), None))
    total = cached + columns
    least = total if earlier is None else columns
    if mask is None:
        visible = torch.ones(rows, total, dtype=torch.bool)
    elif not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < least:
        raise InterpError(
            f"Positions cannot be read from this attention mask: it must be a tensor that covers all {total} "
            "tokens, the cached ones included."
        )
    elif mask.ndim == 4:  # padding is what no query may look at
        visible = (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min).any(2).any(1)
    else:
        visible = mask.bool()
    visible = visible[:, :total].expand(rows, -1).cpu()
    if earlier is None or (mask is not None and mask.ndim == 2 and visible.shape[1] == total):
        return visible
    return torch.cat([earlier[:, :cached], visible[:, -columns:]], dim=1)


def packs_sequences(position_ids: Any, real: Bool[Tensor, "batch column"]) -> bool:
    """Whether a row starts counting again at a real token that follows another, as in padding-free batches."""
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 2 or position_ids.shape[1] < 2:
        return False
    if position_ids.shape[1] != real.shape[1]:
        return False
    position_ids = position_ids.cpu()
    return bool(((position_ids[:, 1:] == 0) & (position_ids[:, :-1] > 0) & real[:, 1:] & real[:, :-1]).any())
