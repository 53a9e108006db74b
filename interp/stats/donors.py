"""Samples, for each example, another example of its class."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray


class DonorSampler:
    """`DonorSampler(classes, identities).draw(rows, random)`: a donor has its row's class, and another identity."""

    def __init__(self, classes: Sequence[Hashable], identities: Sequence[Hashable]) -> None:
        codes = class_codes(classes)
        own = codes * len(codes) + class_codes(identities)
        # In this order a class is one run, and the rows that may not donate are one run inside it.
        self._order = np.argsort(own, kind="stable")
        self._start, size = _runs(codes[self._order], codes)
        self._own_start, self._own_size = _runs(own[self._order], own)
        self.counts: NDArray[np.int64] = size - self._own_size
        """How many donors each row has."""

    def draw(self, rows: ArrayLike, random: np.random.Generator) -> NDArray[np.int64]:
        """One donor for each of these rows, uniformly. None of their `counts` may be zero."""
        rows = np.asarray(rows)
        places = self._start[rows] + random.integers(self.counts[rows])
        return self._order[places + self._own_size[rows] * (places >= self._own_start[rows])]


def class_codes(labels: Sequence[Hashable]) -> NDArray[np.int64]:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(label, len(seen)) for label in labels], dtype=np.int64)


def _runs(ordered: NDArray[np.int64], values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the run of each value starts, and its length."""
    start = np.searchsorted(ordered, values)
    return start, np.searchsorted(ordered, values, side="right") - start
