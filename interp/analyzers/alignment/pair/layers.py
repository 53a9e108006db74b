"""Every layer of one model against every layer of the other. Each layer is read and whitened once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from interp.analyzers.alignment.pair.holdout import Holdout, aligned
from interp.analyzers.alignment.reading.features import ItemFeatures, Matrix
from interp.analyzers.alignment.similarity import Similarities, calibrated
from interp.progress import progress_bar
from interp.stats import Floats, Ints

Reader = Callable[[str], Matrix]


@dataclass(frozen=True)
class LayerGrids:
    """Scores `[source layer, target layer]`, all at one rank. `shuffled` is the displacement of shuffled pairs."""

    rank: int
    displacement: Floats
    pointwise: Floats
    shuffled: Floats


def layer_grids(
    sides: Sequence[ItemFeatures], readers: Sequence[Reader], holdout: Holdout, seed: int
) -> LayerGrids | None:
    """All cells have one rank, the largest that every layer has, since scores at different ranks do not compare."""
    rows, columns = (side.layers for side in sides)
    if len(rows) * len(columns) == 1:
        return None
    generator, cells = torch.Generator().manual_seed(seed), []
    with progress_bar(len(rows) * len(columns) + len(rows) + len(columns), "layers", "") as bar:
        ours, theirs = whitened = [], []  # type: ignore[var-annotated]
        for side, read, found in zip(sides, readers, whitened, strict=True):
            for site in side.layers:
                found.append(holdout.whitened(read(site)))
                bar.update()
        rank = min(layer.rank for layer in (*ours, *theirs))
        for a, b in ((a.leading(rank), b.leading(rank)) for a in ours for b in theirs):
            fitted, shuffled, scorer = aligned(a, b), aligned(a, b.shuffled(generator)), holdout.scorer
            kinds = (scorer.displacement(*fitted), scorer.pointwise(*fitted), scorer.displacement(*shuffled))
            cells.append([kind.mean for kind in kinds])
            bar.update()
    grids = torch.tensor(cells, dtype=torch.float64).T.reshape(3, len(rows), len(columns))
    return LayerGrids(rank, *grids.numpy())


def similarity_grids(
    sides: Sequence[ItemFeatures], readers: Sequence[Reader], reference: Ints, permutations: int, seed: int
) -> Similarities:
    ours, theirs = ([read(site)[reference] for site in side.layers] for side, read in zip(sides, readers, strict=True))
    row, column = (side.layers.index(side.site) for side in sides)
    return calibrated(ours, theirs, (row, column), permutations, seed)
