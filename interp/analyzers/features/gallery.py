"""Each feature's strongest examples and a random sample of its others, kept in constant memory."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.windows import Window

_BEFORE, _AFTER = 10, 4


@dataclass(frozen=True, order=True)
class _Example:
    key: float
    where: tuple[int, int]
    """The row and the token within it."""
    ids: list[int] = field(compare=False)
    values: list[float] = field(compare=False)
    index: int = field(compare=False)


class Gallery:
    """Collects each feature's top and random examples from a stream of batches."""

    def __init__(self, features: Sequence[int], size: int, seed: int) -> None:
        self._features, self._size = list(features), size
        self._generator = torch.Generator().manual_seed(seed)
        self._top: list[list[_Example]] = [[] for _ in features]
        self._random: list[list[_Example]] = [[] for _ in features]
        self._active = torch.zeros(len(features), dtype=torch.long)

    def add(self, windows: Sequence[Window], values: Float[Tensor, "window position feature"]) -> None:
        """`values` are zero at the tokens that do not count."""
        self._active += values.count_nonzero((0, 1))
        for column, acts in enumerate(values.unbind(-1)):
            peaks, positions = acts.abs().max(1)
            self._keep(self._top[column], windows, acts, peaks, torch.stack([torch.arange(len(acts)), positions], 1))
            # The tokens with the largest random keys are a uniform sample of all that were ever offered.
            active = acts.nonzero()
            keys = 1 + torch.rand(len(active), generator=self._generator, dtype=torch.float64)
            self._keep(self._random[column], windows, acts, keys, active)

    def summary(self, tokens: int, spell: Callable[[Iterable[int]], list[str]]) -> list[dict[str, Any]]:
        def shown(examples: list[_Example]) -> list[dict[str, Any]]:
            return [
                {
                    "row": example.where[0],
                    "position": example.where[1],
                    "activation": example.values[example.index],
                    "token_ids": example.ids,
                    "tokens": spell(example.ids),
                    "values": example.values,
                    "index": example.index,
                }
                for example in sorted(
                    examples, key=lambda example: (-abs(example.values[example.index]), example.where)
                )
            ]

        return [
            {"feature": feature, "active": count, "density": count / tokens, "top": shown(top), "random": shown(drawn)}
            for feature, count, top, drawn in zip(
                self._features, self._active.tolist(), self._top, self._random, strict=True
            )
        ]

    def _keep(self, heap: list[_Example], windows: Sequence[Window], acts: Tensor, keys: Tensor, at: Tensor) -> None:
        best = keys.topk(min(self._size, len(keys)))
        for key, (row, position) in zip(best.values.tolist(), at[best.indices].tolist(), strict=True):
            if key == 0 or (len(heap) == self._size and key <= heap[0].key):
                break
            window, start = windows[row], max(position - _BEFORE, 0)
            ids = window.ids[start : position + _AFTER + 1]
            values = acts[row, start : start + len(ids)].tolist()
            example = _Example(key, (window.row, window.offset + position), ids, values, position - start)
            (heapq.heappush if len(heap) < self._size else heapq.heapreplace)(heap, example)
