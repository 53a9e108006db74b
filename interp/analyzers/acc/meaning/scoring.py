"""How well a description tells top pairs from random ones."""

from collections.abc import Sequence
from typing import Any

FALSE_DISCOVERIES = 0.05


def score_calls(top: Sequence[bool | None], random: Sequence[bool | None]) -> dict[str, Any]:
    """From whether each top pair, and each random one, was said to fit. `p` is Fisher's exact test, one-sided."""
    from scipy.stats import fisher_exact

    hits, false = (sum(map(bool, calls)) for calls in (top, random))
    table = [[hits, len(top) - hits], [false, len(random) - false]]
    return {
        "accuracy": (hits + len(random) - false) / (len(top) + len(random)),
        "precision": hits / (hits + false) if hits + false else None,
        "recall": hits / len(top),
        "p": float(fisher_exact(table, alternative="greater").pvalue),
        "unread": [*top, *random].count(None),
    }


def significant(scores: Sequence[dict[str, Any] | None]) -> list[bool]:
    """By Benjamini and Hochberg's procedure. A signal that was not described counts as a test that failed."""
    from scipy.stats import false_discovery_control

    if not scores:
        return []
    adjusted = false_discovery_control([1.0 if score is None else score["p"] for score in scores])
    return [bool(p <= FALSE_DISCOVERIES) for p in adjusted.reshape(-1)]
