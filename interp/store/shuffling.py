"""Positions from many shards in a random order, with only a few shards in use at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Shard = tuple[Tensor, list[int] | None]
"""`[position, ...]`, and the offsets of its rows."""


def shuffled_batches(
    read: Callable[[int], Shard], shards: int, size: int, seed: int, skip: int, mix: int
) -> Iterator[Tensor]:
    random = np.random.default_rng(seed)
    held: list[Tensor] = []
    wanted = size
    for group in np.array_split(random.permutation(shards), -(-shards // mix)):
        opened = [read(shard) for shard in group.tolist()]
        kept = [_positions(*shard, skip) for shard in opened]
        owners = np.repeat(np.arange(len(kept)), list(map(len, kept)))
        order = random.permutation(len(owners))
        owners, places = owners[order], np.concatenate(kept)[order]
        while len(owners):
            held.append(_gather(opened, owners[:wanted], places[:wanted]))
            owners, places, wanted = owners[wanted:], places[wanted:], wanted - len(held[-1])
            if not wanted:
                yield torch.cat(held) if len(held) > 1 else held[0]
                held, wanted = [], size
    if held:
        yield torch.cat(held)


def _positions(values: Tensor, offsets: list[int] | None, skip: int) -> NDArray[np.int64]:
    places = np.arange(len(values))
    return places if offsets is None else places[places - np.repeat(offsets[:-1], np.diff(offsets)) >= skip]


def _gather(opened: list[Shard], owners: NDArray[np.int64], places: NDArray[np.int64]) -> Tensor:
    batch = opened[0][0].new_empty(len(owners), *opened[0][0].shape[1:])
    for owner in np.unique(owners).tolist():
        batch[torch.from_numpy(owners == owner)] = opened[owner][0][torch.from_numpy(places[owners == owner])]
    return batch
