"""A heatmap with a row for each layer, and a column for each head and for each other branch of a block."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from interp.report import Heatmap
from interp.stats import Interval

_BRANCHES = {"mixer": "mixer", "mlp": "MLP", "extra": "extra"}


def layer_map(
    cells: Mapping[tuple[int, Any], float],
    title: str,
    caption: str = "",
    scaled_to_heads: bool = False,
    unit: str = "",
    ends: Sequence[Mapping[tuple[int, Any], float]] = (),
) -> Heatmap:
    """`cells` are by layer and head, or by layer and `mixer`, `mlp` or `extra`. What a layer lacks is left blank.
    `ends` are the low and the high ends of their intervals."""
    layers, present = sorted({layer for layer, _ in cells}), {column for _, column in cells}
    heads = sorted(column for column in present if isinstance(column, int))
    branches = [branch for branch in _BRANCHES if branch in present]
    grid, *bounds = (
        np.array([[own.get((layer, column), np.nan) for column in (*heads, *branches)] for layer in layers])
        for own in (cells, *ends)
    )
    limit = float(np.nanmax(np.abs(grid[:, : len(heads)]))) if scaled_to_heads and heads else None
    columns, interval = [*heads, *map(_BRANCHES.get, branches)], Interval(*bounds) if bounds else None
    return Heatmap(grid, layers, columns, "layer\\head", title, caption, None, limit or None, interval, unit)
