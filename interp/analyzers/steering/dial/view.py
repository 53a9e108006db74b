"""The findings of a trained adapter, and their page."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.steering.dial.sweep import EDGE, ControlResponse
from interp.analyzers.steering.evaluation import cost_table, random_outcomes, steer_name
from interp.analyzers.steering.fitted import SteerFindings
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, number, with_interval


@dataclass(frozen=True)
class DialMetrics:
    site: str
    scale: float
    bound: float
    test: dict[str, ControlResponse]
    """By adapter: `fitted`, `film`, and `random_1` onward."""
    sizes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class DialFindings(SteerFindings):
    metrics: DialMetrics
    pairs_used: int


def dial_report(dial: Artifact[DialFindings]) -> list[Block]:
    responses, edge = dial.found.metrics.test, EDGE * dial.settings["temperature"]
    adapters = {name: response for name, response in responses.items() if name in ("fitted", "film")}
    ends = {
        f"{_name(name)}, c = {point.control:+g}": point
        for name, response in responses.items()
        for point in response.points
        if abs(point.control) == edge
    }
    costs = {"unsteered": next(point for point in responses["fitted"].points if not point.control), **ends}
    curves = Curves(
        [_curve(_name(name), response, edge, name not in adapters) for name, response in responses.items()],
        "control c",
        "change in the gap (nats)",
        "Preference against the control, on held-out pairs",
        "Bands are 95% intervals over pairs.",
    )
    random = {"the best random direction": max(abs(one.swing.value) for one in random_outcomes(responses))}
    measure = "The swing in preference between the control's two ends, in nats,"
    return [
        dial_verdict(responses).comparing(measure, {"DIAL": responses["fitted"].swing}, random).showing(curves),
        Note(_summary(dial)),
        _swings(responses, edge),
        curves,
        _sweep(adapters, dial.found.metrics.bound),
        Fold("Cost on held-out neutral text", [cost_table({name: point.cost for name, point in costs.items()}, "")]),
    ]


def dial_verdict(responses: Mapping[str, ControlResponse]) -> Verdict:
    if responses["fitted"].swing.at_least > max(abs(one.swing.value) for one in random_outcomes(responses)):
        return Verdict(True, "On held-out pairs the adapter moves the preference more than random directions do.")
    return Verdict(
        False,
        "On held-out pairs the control does not clearly move the preference more than a random direction does. "
        "Try more `steps`, more pairs, or another `site`.",
    )


def _name(key: str) -> str:
    return {"fitted": "DIAL", "film": "FiLM"}.get(key) or steer_name(key)


def _summary(dial: Artifact[DialFindings]) -> str:
    metrics = dial.found.metrics
    pairs, (width, rank) = metrics.sizes, dial.tensors["directions"].shape
    largest = max(point.largest for point in dial.found.metrics.test["fitted"].points)
    baseline = f" FiLM has {2 * width:,}, and was given the same steps." if "film" in dial.found.metrics.test else ""
    return (
        f"Trained at {metrics.site} on {dial.found.pairs_used} of {pairs['train']} pairs, and tested on "
        f"{pairs['test']} others. The bound from the weights is {metrics.bound:.4g}, and the largest change observed "
        f"{largest:.4g}. It bounds each coordinate of this site, and not the logits. DIAL has "
        f"{width * (rank + 1):,} parameters.{baseline}"
    )


def _swings(responses: Mapping[str, ControlResponse], edge: float) -> Table:
    rows = [
        {
            "adapter": _name(name),
            "swing (95% interval)": with_interval(response.swing, "+.2f"),
            "pairs that rise": f"{response.pairs_that_rise:.0%}",
            "Spearman": number(response.spearman if len(response.points) > 3 else None),
            f"KL at ±{edge:g}": number(max(point.kl for point in response.points if abs(point.control) == edge), ".3f"),
        }
        for name, response in responses.items()
    ]
    return Table.of(
        rows,
        "Effect on held-out pairs",
        f"The gap is log p(positive) - log p(negative), in nats, and the swing its change from c = -{edge:g} to "
        f"{edge:g}. Spearman's correlation is of the mean gap with c in that range. KL is per token of neutral text, "
        "the larger of the two. A random adapter moves each token as far as DIAL does.",
    )


def _curve(name: str, response: ControlResponse, edge: float, control: bool) -> Curve:
    points = [point for point in response.points if abs(point.control) <= edge]
    curve = Curve.of(name, [point.control for point in points], [point.shift for point in points], control)
    return replace(curve, low=None, high=None) if control else curve


def _sweep(adapters: Mapping[str, ControlResponse], bound: float) -> Table:
    rows = [
        {
            "adapter": "" if index else _name(name),
            "c": f"{point.control:g}",
            "gap": number(point.gap),
            "positive wins": f"{point.preferred:.0%}",
            "loss +": number(point.losses[0]),
            "loss -": number(point.losses[1]),
            "KL": number(point.kl, ".3f"),
            "largest change": f"{point.largest:.4g}",
            "÷ bound": number(point.largest / bound, ".3f" if point.largest < 100 * bound else ".0f"),
        }
        for name, response in adapters.items()
        for index, point in enumerate(response.points)
    ]
    return Table.of(
        rows,
        "Every control",
        "The losses are nats per token of the positive and the negative continuations. The bound is DIAL's.",
    )
