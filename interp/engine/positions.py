"""Resolves `at` (positions and span names) to indexes among a prompt's real tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from interp.errors import InterpError, suggest

At = int | str | Sequence[int | str]
"""A position (negative from the prompt's end), a span (`"S2"`), a token of one (`"S2[-1]"`), or a list."""


def checked_at(at: Any) -> At | None:
    """`at` as an int, a string or a list of these."""
    at = at.tolist() if hasattr(at, "tolist") else at
    if at is None or isinstance(at, str):
        return at
    items = list(at) if isinstance(at, Iterable) else [at]
    if not items or not all(isinstance(i, Integral | str) and not isinstance(i, bool) for i in items):
        raise InterpError(f"`at` is a position, a span's name, or a non-empty list of these, not {at!r}.")
    items = [item if isinstance(item, str) else int(item) for item in items]
    return items if isinstance(at, Iterable) else items[0]


def is_single(at: At | None) -> bool:
    """Whether the position axis is dropped."""
    return isinstance(at, int | str)


def locate(
    at: At, length: int, spans: Mapping[str, list[int]], label: str, max_new_tokens: int | None = 0
) -> list[int]:
    """The positions of `at` in a prompt of `length` tokens, which up to `max_new_tokens` generated ones may follow."""
    positions = []
    for item in [at] if isinstance(at, int | str) else at:
        if isinstance(item, str):
            positions += _span(item, spans, label)
        elif item < -length or (max_new_tokens is not None and item >= length + max_new_tokens):
            more = f" and at most {max_new_tokens} generated" if max_new_tokens else ""
            raise InterpError(
                f"Position {item} is out of range: {label} has {length} tokens{more}. Positions count each "
                "prompt's own tokens from 0, never padding; -1 is its last."
            )
        else:
            positions.append(item + length if item < 0 else item)
    return positions


def _span(item: str, spans: Mapping[str, list[int]], label: str) -> list[int]:
    if item in spans:
        return spans[item]
    if (match := re.fullmatch(r"(.+)\[(-?[0-9]+)\]", item)) and match[1] in spans:
        span, index = spans[match[1]], int(match[2])
        if not -len(span) <= index < len(span):
            raise InterpError(f"{item!r} is out of range: that span has {len(span)} tokens in {label}.")
        return [span[index]]
    known = f"It has {', '.join(map(repr, spans))}." if spans else "Spans are set with `Prompt(..., spans=...)`."
    raise InterpError(f"There is no span {item!r} in {label}.{suggest(item, spans)} {known}")
