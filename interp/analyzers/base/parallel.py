"""`ParallelMap`: how an analyzer lets its work run in several processes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""`def run(self, model, prompts, spread: ParallelMap = map)` lets an analyzer be given workers.

`spread(function, items)` yields what `map` would, in order, but the function may run in another process, on a
copy of the model under the same edits. So it must return what it finds, and change nothing outside itself. Whatever
joins the items, such as a mean or a bootstrap, is computed after it as usual. In a command, each value is also saved,
so that an interrupted run goes on from there.
"""


def can_spread(analyzer: Any) -> bool:
    return "spread" in inspect.signature(analyzer.run).parameters


def spread_width(spread: ParallelMap) -> int:
    """How many items are worked on at once."""
    return getattr(spread, "width", 1)
