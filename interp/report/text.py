"""Tokens and numbers as short, safe strings."""

import math
import re
import unicodedata
from typing import Protocol


def printable(text: object) -> str:
    """Control and direction characters written as escapes, so that they can be seen and cannot act."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in str(text))


def quoted(token: str) -> str:
    """A token with its spaces showing."""
    return f'"{token}"'


def token_at(tokens: list[str], position: int) -> str:
    """`Mary[1]`: the position tells repeated words apart."""
    return f"{tokens[position].strip(' ') or quoted(tokens[position])}[{position}]"


def as_head(site: str) -> str:
    """`z.9.1` as reports write it, `head 9.1`. Any other site stays as it is."""
    return re.sub(r"\bz\.(\d+\.\d+)", r"head \1", site)


def number(value: float | None, spec: str = ".2f") -> str:
    """A dash for None and for NaN."""
    if value is None or math.isnan(value):
        return "-"
    return format(value, f"{spec[:1]}z{spec[1:]}" if spec[0] == "+" else f"z{spec}")


def percent(value: float | None) -> str:
    return "<0.1%" if 0 < (value or 0) < 0.001 else number(value, ".1%")


def between(low: float | None, high: float | None, spec: str = ".2f") -> str:
    """`0.81 to 0.92`."""
    return f"{number(low, spec)} to {number(high, spec)}"


class Bounded(Protocol):
    """A figure with the ends of its interval, as an `Estimate` has them."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...


def with_interval(estimate: Bounded | None, spec: str = ".2f") -> str:
    """`0.87 (0.81 to 0.92)`."""
    if estimate is None:
        return "-"
    interval = "no interval" if estimate.low is None else between(estimate.low, estimate.high, spec)
    return f"{number(estimate.value, spec)} ({interval})"
