"""Tokens and numbers as short, safe strings."""

import unicodedata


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


def number(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, f"{spec[:1]}z{spec[1:]}" if spec[0] == "+" else f"z{spec}")


def percent(value: float | None) -> str:
    return "-" if value is None else "<0.1%" if 0 < value < 0.001 else f"{value:z.1%}"
