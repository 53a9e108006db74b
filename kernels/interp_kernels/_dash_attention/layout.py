"""Where each sequence's real tokens and chunks lie."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from interp_kernels._errors import KernelError


def find_spans(valid: Tensor, from_first_token: bool) -> Tensor:
    """`[batch, 3]`: where the chunk grid begins, the first real token, and one past the last."""
    start = valid.to(torch.uint8).argmax(1)
    end = start + valid.sum(1)
    columns = torch.arange(valid.shape[1], device=valid.device)
    holes = (valid & (columns >= end[:, None])).any(1)
    if holes.any():
        raise KernelError(
            f"Row {int(holes.nonzero()[0])} of `valid` has padding between real tokens. "
            "Padding may only come before and after them; to generate from a batch, pad on the left."
        )
    return torch.stack([start * from_first_token, start, end], dim=1)


find_spans_operator = torch.library.custom_op("interp_kernels::find_spans", find_spans, mutates_args=())


@find_spans_operator.register_fake
def _(valid: Tensor, from_first_token: bool) -> Tensor:
    return valid.new_empty((valid.shape[0], 3), dtype=torch.int64)


Padding = tuple[tuple[int, int], ...]
"""For sequences that grow: each one's first real token, and one past its last or `OPEN`. Empty without padding."""
OPEN = 2**31 - 1


def padding_of(bounds: Iterable[Sequence[int]], keys: int) -> Padding:
    """From rows that end in a start and an end, as those of `find_spans` do, as far as the first `keys` show it."""
    padding = tuple((min(start, keys), OPEN if end >= keys else end) for *_, start, end in bounds)
    return padding if any(row != (0, OPEN) for row in padding) else ()


class Reach(NamedTuple):
    """The chunks that queries can see, as `[batch or 1, 1, query or 1, 1]`. Padding has `own` = -1."""

    first: Tensor
    own: Tensor


def reach(spans: Tensor | None, queries: int, keys: int, chunk_size: int, device: torch.device) -> Reach:
    positions = torch.arange(keys - queries, keys, device=device).view(1, 1, -1, 1)
    if spans is None:
        return Reach(positions.new_zeros(1, 1, 1, 1), positions // chunk_size)
    origin, start, end = spans.T[:, :, None, None, None]
    own = torch.where((positions >= start) & (positions < end), (positions - origin) // chunk_size, -1)
    return Reach((start - origin) // chunk_size, own)


def slabs(queries: int, keys: int, size: int) -> Iterator[tuple[slice, int]]:
    """Runs of queries, each with the number of keys up to its last.

    Routing is a query-by-chunk table. Holding one run of it at a time keeps memory linear in the context.
    """
    for first in range(0, queries, size):
        last = min(first + size, queries)
        yield slice(first, last), keys - queries + last
