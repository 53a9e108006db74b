"""The findings of a carried direction, and their report."""

from dataclasses import dataclass

from interp.analyzers.alignment.reading.features import FeatureSpace
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Note, Table, Verdict, number, percent, with_interval
from interp.stats import Estimate
from interp.store import Omittable


@dataclass(frozen=True)
class CarriedEffect:
    """How far one direction shifts the logit difference, and the whole next-token distribution."""

    shift: Estimate
    kl: float


@dataclass(frozen=True)
class RandomEffects:
    """The same for some random directions, and the carried one's p-value among them."""

    shifts: list[float]
    kl: float
    p: float


@dataclass(frozen=True)
class CarryMetrics:
    carried: CarriedEffect
    opposite: CarriedEffect
    random: RandomEffects
    random_maps: RandomEffects
    kept: float
    sizes: dict[str, int]
    displacement: float
    """Of the alignment, as is `rank`."""
    rank: int

    @property
    def controls(self) -> dict[str, RandomEffects]:
        return {"random directions": self.random, "random rotations in place of the map": self.random_maps}

    @property
    def verdict(self) -> Verdict:
        rivals = [
            f"{count} of the {len(control.shifts)} {name}"
            for name, control in self.controls.items()
            if (count := sum(shift >= self.carried.shift.value for shift in control.shifts))
        ]
        if not rivals:
            return Verdict.over("the carried direction", dict.fromkeys(self.controls, True))
        advice = f" The map keeps only {percent(self.kept)} of the direction; try a higher `rank`." * (self.kept < 0.5)
        return Verdict(False, f"The answer shifts as far under {' and '.join(rivals)}.{advice}")


@dataclass(frozen=True)
class CarryFindings:
    metrics: CarryMetrics
    site: str
    source: FeatureSpace
    module: Omittable[str] = None
    """Whose output the site is."""


def carry_report(fitted: Artifact[CarryFindings]) -> list[Block]:
    found, metrics = fitted.found, fitted.found.metrics
    rows = [
        [name, with_interval(effect.shift, "+.2f"), number(effect.kl, ".3f"), ""]
        for name, effect in (("carried direction", metrics.carried), ("its opposite", metrics.opposite))
    ]
    for name, control in metrics.controls.items():
        spread = f"from {min(control.shifts):+.2f} to {max(control.shifts):+.2f}"
        rows.append([f"{len(control.shifts)} {name}", spread, number(control.kl, ".3f"), number(control.p, ".3f")])
    return [
        metrics.verdict.comparing(
            "The change in logit difference",
            {"the carried direction": metrics.carried.shift},
            {f"the best of {len(own.shifts)} {name}": max(own.shifts) for name, own in metrics.controls.items()},
            "+.2f",
        ),
        Note(
            f"From {found.source} to {found.site}, at strength {fitted.settings['strength']:g}. The map has a held-out "
            f"displacement of {metrics.displacement:.2f}, and its {metrics.rank} components hold "
            f"{percent(metrics.kept)} of the direction's squared length."
        ),
        Table(
            ["added", "change in logit difference", "KL, nats", "p"],
            rows,
            f"On {metrics.sizes['test']:,} prompts",
            "Answer minus contrast, with a 95% interval over prompts. The controls have the carried direction's "
            "length, and p is (1 + those that shift the answer as far) / (1 + their number). KL is how far the whole "
            "next-token distribution moves.",
        ),
    ]
