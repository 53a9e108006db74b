"""Groups prompts into the batches that are traced together."""

import math
from collections.abc import Sequence

from interp.engine import Model

_BYTES = 500_000_000
_MOST_PROMPTS = 32
"""An interruption costs the batch in progress."""
_VECTORS, _PATTERNS = 9, 3
"""What a stream keeps for each token and layer, in vectors of `d_model` and in copies of its attention rows."""


def plan_batches(model: Model, lengths: Sequence[int], size: int | None, workers: int = 1) -> list[list[int]]:
    """Indexes of prompts. The longest go first, so a lack of memory shows at once."""
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not room:
            length = lengths[index]
            needed = 4 * model.n_layers * length * (_VECTORS * model.d_model + _PATTERNS * model.n_heads * length)
            room = size or max(1, min(_BYTES // max(needed, 1), _MOST_PROMPTS, math.ceil(len(lengths) / workers)))
            batches.append([])
        batches[-1].append(index)
        room -= 1
    return batches
