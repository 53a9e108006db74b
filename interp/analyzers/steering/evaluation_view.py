"""The table of what steers cost, as every method shows it."""

from collections.abc import Mapping
from typing import Any

from interp.report import Table, number, with_interval

_CAPTIONS = {"opposite": "opposite sign"}


def steer_name(key: str) -> str:
    return _CAPTIONS.get(key, key.replace("_", " "))


def cost_table(outcomes: Mapping[str, Mapping[str, Any]], title: str = "Cost on held-out neutral text") -> Table:
    rows = [
        [
            "" if index else genre,
            steer_name(name),
            number(cost["perplexity"], ".2f" if cost["perplexity"] < 1e5 else ".2g"),
            "" if name == "unsteered" else _rise(cost["rise"]),
            number(cost["kl"]["value"], ".3f"),
            f"{cost['moved']:.1%}",
        ]
        for genre in next(iter(outcomes.values()))["cost"]
        for index, (name, cost) in enumerate((name, outcome["cost"][genre]) for name, outcome in outcomes.items())
    ]
    return Table(
        ["text", "steer", "perplexity", "rise (95% interval)", "KL", "tokens moved"],
        rows,
        title,
        "KL is from the unsteered model, in nats per token. A random steer moves the same tokens as the fitted one, "
        "by the same lengths.",
    )


def _rise(rise: Mapping[str, Any]) -> str:
    return with_interval(rise, "+.1%") if rise["value"] < 100 else "over 100 times"
