"""The page of a trained adapter."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.steering.dial.sweep import EDGE
from interp.analyzers.steering.evaluation import random_outcomes
from interp.analyzers.steering.evaluation_view import cost_table, steer_name
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, number, with_interval


def dial_report(dial: Artifact) -> list[Block]:
    responses, edge = dial["test"], EDGE * dial.settings["temperature"]
    adapters = {name: responses[name] for name in ("fitted", "film") if name in responses}
    ends = {
        f"{_name(name)}, c = {point['control']:+g}": point
        for name, response in responses.items()
        for point in response["points"]
        if abs(point["control"]) == edge
    }
    costs = {"unsteered": next(point for point in responses["fitted"]["points"] if not point["control"]), **ends}
    return [
        dial_verdict(responses),
        Note(_summary(dial)),
        _swings(responses, edge),
        Curves(
            [_curve(_name(name), response, edge, name not in adapters) for name, response in responses.items()],
            "control c",
            "change in the gap (nats)",
            "Preference against the control, on held-out pairs",
            "Bands are 95% intervals over pairs.",
        ),
        _sweep(adapters, dial["bound"]),
        Fold("Cost on held-out neutral text", [cost_table(costs, "")]),
    ]


def dial_verdict(responses: Mapping[str, Any]) -> Verdict:
    if responses["fitted"]["swing"]["low"] > max(abs(one["swing"]["value"]) for one in random_outcomes(responses)):
        return Verdict(True, "On held-out pairs the adapter moves the preference more than random directions do.")
    return Verdict(
        False,
        "On held-out pairs the control does not clearly move the preference more than a random direction does. "
        "Try more `steps`, more pairs, or another `site`.",
    )


def _name(key: str) -> str:
    return {"fitted": "DIAL", "film": "FiLM"}.get(key) or steer_name(key)


def _summary(dial: Artifact) -> str:
    pairs, (width, rank) = dial["sizes"], dial["directions"].shape
    largest = max(point["largest"] for point in dial["test"]["fitted"]["points"])
    baseline = f" FiLM has {2 * width:,}, and was given the same steps." if "film" in dial["test"] else ""
    return (
        f"Trained at {dial['site']} on {dial['pairs_used']} of {pairs['train']} pairs, and tested on "
        f"{pairs['test']} others. The bound from the weights is {dial['bound']:.4g}, and the largest change observed "
        f"{largest:.4g}. It bounds each coordinate of this site, and not the logits. DIAL has "
        f"{width * (rank + 1):,} parameters.{baseline}"
    )


def _swings(responses: Mapping[str, Any], edge: float) -> Table:
    rows = [
        [
            _name(name),
            with_interval(response["swing"], "+.2f"),
            f"{response['pairs_that_rise']:.0%}",
            number(response["spearman"] if len(response["points"]) > 3 else None),
            number(max(_kl(point) for point in response["points"] if abs(point["control"]) == edge), ".3f"),
        ]
        for name, response in responses.items()
    ]
    return Table(
        ["adapter", "swing (95% interval)", "pairs that rise", "Spearman", f"KL at ±{edge:g}"],
        rows,
        "Effect on held-out pairs",
        f"The gap is log p(positive) - log p(negative), in nats, and the swing its change from c = -{edge:g} to "
        f"{edge:g}. Spearman's correlation is of the mean gap with c in that range. KL is per token of neutral text, "
        "the larger of the two. A random adapter moves each token as far as DIAL does.",
    )


def _curve(name: str, response: Mapping[str, Any], edge: float, control: bool) -> Curve:
    points = [point for point in response["points"] if abs(point["control"]) <= edge]
    value, low, high = ([point["shift"][key] for point in points] for key in ("value", "low", "high"))
    controls = [point["control"] for point in points]
    return Curve(name, controls, value, control=True) if control else Curve(name, controls, value, low, high)


def _sweep(adapters: Mapping[str, Any], bound: float) -> Table:
    rows = [
        [
            "" if index else _name(name),
            f"{point['control']:g}",
            number(point["gap"]),
            f"{point['preferred']:.0%}",
            *(number(loss) for loss in point["losses"]),
            number(_kl(point), ".3f"),
            f"{point['largest']:.4g}",
            number(point["largest"] / bound, ".3f" if point["largest"] < 100 * bound else ".0f"),
        ]
        for name, response in adapters.items()
        for index, point in enumerate(response["points"])
    ]
    return Table(
        ["adapter", "c", "gap", "positive wins", "loss +", "loss -", "KL", "largest change", "÷ bound"],
        rows,
        "Every control",
        "The losses are nats per token of the positive and the negative continuations. The bound is DIAL's.",
    )


def _kl(point: Mapping[str, Any]) -> float:
    return max(cost["kl"]["value"] for cost in point["cost"].values())
