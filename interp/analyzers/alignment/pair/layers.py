"""Every layer of one model against every layer of the other. Each layer is read and whitened once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from interp.analyzers.alignment.pair.holdout import Holdout, aligned
from interp.analyzers.alignment.reading.features import ItemFeatures, Matrix
from interp.analyzers.alignment.reading.splitting import Indexes
from interp.analyzers.alignment.similarity import calibrated
from interp.progress import progress_bar

Reader = Callable[[str], Matrix]


def layer_grids(
    sides: Sequence[ItemFeatures], readers: Sequence[Reader], holdout: Holdout, seed: int
) -> dict[str, Any] | None:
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
    return {"rank": rank, **dict(zip(("displacement", "pointwise", "shuffled"), grids, strict=True))}


def similarity_grids(
    sides: Sequence[ItemFeatures], readers: Sequence[Reader], reference: Indexes, permutations: int, seed: int
) -> dict[str, Any]:
    ours, theirs = ([read(site)[reference] for site in side.layers] for side, read in zip(sides, readers, strict=True))
    row, column = (side.layers.index(side.site) for side in sides)
    return calibrated(ours, theirs, (row, column), permutations, seed)
