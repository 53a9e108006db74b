"""How well a description tells top pairs from random ones."""

from collections.abc import Sequence
from typing import Any

FALSE_DISCOVERIES = 0.05


def score_calls(top: Sequence[bool | None], random: Sequence[bool | None]) -> dict[str, Any] | None:
    """From whether each top pair, and each random one, was said to fit. `p` is Fisher's exact test, one-sided.

    Replies that could not be read are left out, and the two kinds of pair count equally. None if most of one kind are.
    """
    from scipy.stats import fisher_exact

    (hits, misses), (false, right) = table = [[calls.count(True), calls.count(False)] for calls in (top, random)]
    if 2 * (hits + misses) < len(top) or 2 * (false + right) < len(random):
        return None
    recall, false_rate = hits / (hits + misses), false / (false + right)
    return {
        "accuracy": (recall + 1 - false_rate) / 2,
        "precision": recall / (recall + false_rate) if hits + false else None,
        "recall": recall,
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
