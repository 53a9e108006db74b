"""The one memory budget, which decides how much of any work is done at once."""

from collections.abc import Callable, Sequence

BUDGET_BYTES = 500_000_000
"""What one step may hold beside the model."""


def at_once(bytes_each: float, most: int | None = None, budget: float | None = None) -> int:
    """How many items fit in the budget, and at least one. `bytes_each` counts an item's temporary copies too.

    `most` keeps a step short, since an interruption costs the step in progress.
    """
    fitting = int((budget or BUDGET_BYTES) // max(bytes_each, 1))
    return max(min(fitting, most or fitting), 1)


def slices(count: int, size: int) -> list[slice]:
    """Consecutive runs of `size` items among `count`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def longest_first(lengths: Sequence[int], size_for: Callable[[int], int]) -> list[list[int]]:
    """Batches of indexes, each of the size for its longest item. A lack of memory then shows at once."""
    waiting, batches = sorted(range(len(lengths)), key=lambda index: -lengths[index]), []
    while waiting:
        size = size_for(lengths[waiting[0]])
        batches.append(waiting[:size])
        del waiting[:size]
    return batches
