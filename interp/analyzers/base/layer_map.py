"""A heatmap with a row for each layer, and a column for each head and for each other branch of a block."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from interp.report import Heatmap

_BRANCHES = {"mixer": "mixer", "mlp": "MLP", "extra": "extra"}


def layer_map(
    cells: Mapping[tuple[int, Any], float], title: str, caption: str = "", scaled_to_heads: bool = False
) -> Heatmap:
    """`cells` are by layer and head, or by layer and `mixer`, `mlp` or `extra`. What a layer lacks is left blank."""
    layers, present = sorted({layer for layer, _ in cells}), {column for _, column in cells}
    heads = sorted(column for column in present if isinstance(column, int))
    branches = [branch for branch in _BRANCHES if branch in present]
    grid = np.array([[cells.get((layer, column), np.nan) for column in (*heads, *branches)] for layer in layers])
    limit = float(np.nanmax(np.abs(grid[:, : len(heads)]))) if scaled_to_heads and heads else None
    return Heatmap(grid, layers, [*heads, *map(_BRANCHES.get, branches)], "layer", title, caption, limit=limit or None)
