"""The examples of some features in a corpus: the peak of each window, and a random sample of the active tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.examples import ExampleSlots, TopExamples
from interp.analyzers.fitting.windows import Window

_BEFORE, _AFTER = 10, 4
_CONTEXT = _BEFORE + 1 + _AFTER


@dataclass(frozen=True)
class CorpusExample:
    """A token of the corpus, with the feature's values on the tokens around it."""

    row: int
    position: int
    activation: float
    token_ids: list[int]
    tokens: list[str]
    values: list[float]
    index: int
    """Of the token itself among `tokens`."""


@dataclass(frozen=True)
class FeatureGallery:
    """How often a feature is active, with its strongest examples and random ones."""

    feature: int
    active: int
    density: float
    top: list[CorpusExample]
    random: list[CorpusExample]


class Gallery:
    """Collects each feature's top and random examples from a stream of batches."""

    def __init__(self, features: Sequence[int], size: int, seed: int) -> None:
        self._features, self._size = list(features), size
        self._active = torch.zeros(len(features), dtype=torch.long)
        # A place is the row, the position, the token's index in the context, and the context's token ids.
        self._kept = TopExamples(
            len(features), size, size, place=3 + _CONTEXT, context=_CONTEXT, dtype=torch.float64, seed=seed
        )

    def add(self, windows: Sequence[Window], values: Float[Tensor, "window position feature"]) -> None:
        """`values` are zero at the tokens that do not count."""
        self._active += values.count_nonzero((0, 1))
        by_feature = values.permute(2, 0, 1)
        peaks, random = torch.zeros(2, *by_feature.shape, dtype=torch.float64)
        strengths, positions = by_feature.abs().max(-1, keepdim=True)
        peaks.scatter_(-1, positions, strengths.double())
        random[by_feature != 0] = self._kept.random_keys(int(values.count_nonzero()))

        def examples(places: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            found = [_example(windows, by_feature[feature], int(places[feature])) for feature in kept]
            return torch.tensor([place for place, _ in found]), torch.stack([own for _, own in found])

        for slots, keys in ((self._kept.top, peaks), (self._kept.random, random)):
            best = keys.flatten(1).topk(min(self._size, keys[0].numel()))
            for own, places in zip(best.values.T, best.indices.T, strict=True):
                slots.offer(torch.arange(len(own)), own, partial(examples, places))

    def summary(self, tokens: int, spell: Callable[[Iterable[int]], list[str]]) -> list[FeatureGallery]:
        def shown(slots: ExampleSlots, feature: int) -> list[CorpusExample]:
            examples = []
            for place, values in zip(slots.places[feature].tolist(), slots.values[feature].tolist(), strict=True):
                (row, position, index), ids = place[:3], [token for token in place[3:] if token >= 0]
                if ids:
                    examples.append(
                        CorpusExample(row, position, values[index], ids, spell(ids), values[: len(ids)], index)
                    )
            return sorted(examples, key=lambda one: (-abs(one.activation), one.row, one.position))

        return [
            FeatureGallery(feature, count, count / tokens, shown(self._kept.top, i), shown(self._kept.random, i))
            for i, (feature, count) in enumerate(zip(self._features, self._active.tolist(), strict=True))
        ]


def _example(
    windows: Sequence[Window], values: Float[Tensor, "window position"], flat: int
) -> tuple[list[int], Tensor]:
    row, position = divmod(flat, values.shape[1])
    window, start = windows[row], max(position - _BEFORE, 0)
    ids = window.ids[start : position + _AFTER + 1]
    place = [window.row, window.offset + position, position - start, *ids, *[-1] * (_CONTEXT - len(ids))]
    return place, torch.nn.functional.pad(values[row, start : start + len(ids)], (0, _CONTEXT - len(ids)))
