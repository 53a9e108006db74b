"""Phrases and blocks that both results show."""

from collections.abc import Mapping

from interp.analyzers.result import Result
from interp.report import Block, Fold, Table, number


def between(interval: Mapping[str, float] | None, spec: str = ".2f") -> str:
    return "-" if interval is None else f"{number(interval['low'], spec)} to {number(interval['high'], spec)}"


def replacement_label(result: Result) -> str:
    """Completes "every edge ..."."""
    if (means := result["means"]) is not None:
        count = len(means["templates"])
        return f"set to its mean over the {means['of']} prompts of the same template ({count} template(s))"
    return "set to zero" if result.settings["replacement"] == "zero" else "taken from the corrupt prompt"


def dropped_rows(result: Result) -> list[Block]:
    rows = [[str(row["index"]), row["reason"].splitlines()] for row in result["dropped"]]
    return [Fold("Dropped prompts", [Table(["prompt", "reason"], rows)])] if rows else []
