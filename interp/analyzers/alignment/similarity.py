"""Similarity without a map (mutual nearest neighbours, and CKA) for every pair of layers, under any permutation.

Permuting the items only reorders a Gram matrix and a neighbour list, so each layer's are computed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.progress import progress_bar
from interp.stats import Calibration, Floats, calibrate

REFERENCE_ITEMS = 1024
MEASURES = ("mutual_knn", "cka", "unbiased_cka")
_CLIP, _JITTER = 0.95, 1e-13
_CACHED_ENTRIES = 8192
"""Of a permuted Gram matrix: so few stay in the cache between being gathered and being multiplied."""
Grid = Float[Tensor, "layer other_layer"]


def prepared(x: Float[Tensor, "item d"]) -> Float[Tensor, "item d"]:
    """Outliers clipped and rows of unit length, as in Huh et al. (2024). Features too sparse for it are not clipped."""
    limit = float(np.quantile(x.abs().numpy(), _CLIP)) or torch.inf
    return torch.nn.functional.normalize(x.double().clamp(-limit, limit), dim=1, eps=1e-300)


@dataclass(frozen=True)
class Kernels:
    """The neighbour graphs and Gram matrices of one model's layers."""

    above: Float[Tensor, "pair layer"]
    """The centred Gram matrices above their diagonals, row by row."""
    diagonal: Float[Tensor, "item layer"]
    neighbours: Int[Tensor, "layer item k"]

    @classmethod
    def of(cls, layers: Sequence[Float[Tensor, "item d"]], k: int, generator: torch.Generator) -> "Kernels":
        """Ties between neighbours fall at random: if they fell by row, two unrelated models would agree on them."""
        count = len(layers[0])
        rows, columns = torch.triu_indices(count, count, 1)
        jitter = _JITTER * torch.rand(count, count, generator=generator, dtype=torch.float64)
        above, diagonals, neighbours = [], [], []
        for x in layers:
            gram = x @ x.T
            centred = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
            above.append(centred[rows, columns])
            diagonals.append(centred.diagonal().clone())
            neighbours.append((gram + jitter).fill_diagonal_(-torch.inf).topk(k).indices)
        return cls(torch.stack(above, 1), torch.stack(diagonals, 1), torch.stack(neighbours))


class Similarity:
    """`Similarity(ours, theirs)(order)` scores our item i against their item `order[i]`."""

    def __init__(self, ours: Kernels, theirs: Kernels) -> None:
        self._ours, self._theirs = ours, theirs
        layers, count, _ = ours.neighbours.shape
        self._rows, self._columns = torch.triu_indices(count, count, 1)
        self._places = torch.zeros(count, count, dtype=torch.int32)
        self._places[self._rows, self._columns] = torch.arange(len(self._rows), dtype=torch.int32)
        self._places = self._places + self._places.T
        self._upper = (self._rows * count + self._columns).int()
        near = torch.zeros(layers, count, count, dtype=torch.bool).scatter_(2, ours.neighbours, True)
        self._near = near.flatten(1).T.contiguous()
        own = [_hsic(side.above.T @ side.above, side.diagonal, side.diagonal) for side in (ours, theirs)]
        self._norms = [torch.outer(a.diagonal(), b.diagonal()).sqrt() for a, b in zip(*own, strict=True)]

    def __call__(self, order: Int[Tensor, "item"]) -> dict[str, Grid]:
        ours, theirs, count = self._ours, self._theirs, len(order)
        places = self._places.index_select(0, order).index_select(1, order).view(-1).index_select(0, self._upper)
        above = ours.above.new_zeros(ours.above.shape[1], theirs.above.shape[1])
        for own, wanted in zip(ours.above.split(_CACHED_ENTRIES), places.split(_CACHED_ENTRIES), strict=True):
            above.addmm_(own.T, theirs.above.index_select(0, wanted))
        ckas = _hsic(above, ours.diagonal, theirs.diagonal[order])
        plain, unbiased = ((value / norm).nan_to_num(0, 0, 0) for value, norm in zip(ckas, self._norms, strict=True))
        back = order.argsort()
        links = (back[:, None] * count + back[theirs.neighbours]).flatten(1)
        shared = self._near.index_select(0, links.flatten()).view(*links.shape, -1).sum(1)
        return dict(zip(MEASURES, (shared.T.double() / links.shape[1], plain, unbiased), strict=True))


@dataclass(frozen=True)
class CalibratedGrid:
    """One measure for every pair of layers. The `best` pair is set against the maxima of permuted grids."""

    grid: Floats
    site: Calibration
    best: Calibration


@dataclass(frozen=True)
class Similarities:
    """The measures of similarity without a map, on so many items."""

    items: int
    k: int
    mutual_knn: CalibratedGrid
    cka: CalibratedGrid
    unbiased_cka: CalibratedGrid


def calibrated(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], main: tuple[int, int], permutations: int, seed: int
) -> Similarities:
    """`main` is the pair of layers that the map joins."""
    count = len(ours[0])
    k = min(10, max(count // 4, 1))
    generator = torch.Generator().manual_seed(seed)
    similarity = Similarity(*(Kernels.of([prepared(x) for x in side], k, generator) for side in (ours, theirs)))
    observed, nulls = similarity(torch.arange(count)), []
    with progress_bar(permutations, "permutations", "") as bar:
        for _ in range(permutations):
            nulls.append(similarity(torch.randperm(count, generator=generator)))
            bar.update()

    def measure(name: str) -> CalibratedGrid:
        grid, null = observed[name], torch.stack([one[name] for one in nulls])
        site = calibrate(float(grid[main]), null[:, main[0], main[1]].numpy())
        return CalibratedGrid(grid.numpy(), site, calibrate(float(grid.max()), null.amax((1, 2)).numpy()))

    return Similarities(count, k, *map(measure, MEASURES))


def _hsic(above: Grid, ours: Float[Tensor, "item layer"], theirs: Float[Tensor, "item layer"]) -> tuple[Grid, Grid]:
    """Plain and unbiased, up to a factor, from the products above the diagonals and from the diagonals.

    The unbiased estimator ignores centring, and off its diagonal a centred matrix's rows sum to minus that diagonal.
    """
    count, diagonals = len(ours), ours.T @ theirs
    traces = torch.outer(ours.sum(0), theirs.sum(0))
    return 2 * above + diagonals, 2 * above + (traces / (count - 1) - 2 * diagonals) / (count - 2)
