"""The findings of a joint alignment, and their report."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from interp.analyzers.alignment.cosines import bracketed
from interp.analyzers.alignment.joint.scores import SHUFFLES, Agreement, Dependence
from interp.analyzers.alignment.reading.features import FeatureSpace, RecordedSpace
from interp.report import Block, Curve, Curves, Heatmap, Note, Table, Verdict, number, with_interval
from interp.stats import Estimate


@dataclass(frozen=True)
class PartProbes:
    """The accuracy of a probe for the label in each part of each model, and of guessing the commonest class."""

    majority: Estimate
    models: list[dict[str, Estimate]]


@dataclass(frozen=True, kw_only=True)
class JointMetrics(Agreement):
    rank: int
    part: int
    sizes: dict[str, int]
    paired_by: str
    probes: PartProbes | None
    dependence: list[dict[str, Dependence]]
    sweeps: int


@dataclass(frozen=True)
class JointFindings:
    metrics: JointMetrics
    models: Sequence[RecordedSpace | FeatureSpace]


def joint_report(found: JointFindings) -> list[Block]:
    fitted = found.metrics
    sizes, rank, part, scores = fitted.sizes, fitted.rank, fitted.part, fitted.scores
    numbers = [str(index) for index in range(len(found.models))]
    names = {
        "shared": f"shared: first {part}",
        "private": f"private: last {part}",
        "gap": "shared minus private",
        "all": f"all {rank}",
    }
    axes = list(range(1, rank + 1))
    beaten = {"shuffled pairs": scores.fitted["all"].at_least > scores.shuffled["all"].max}
    return [
        Verdict.over("the models' agreement", beaten).comparing(
            "Held-out displacement",
            {"the fitted maps": scores.fitted["all"]},
            {"the best shuffle of the pairs": scores.shuffled["all"].max},
        ),
        Table(["model", ""], [[n, str(side)] for n, side in zip(numbers, found.models, strict=True)]),
        Note(
            f"Fitted on {sizes['train']:,} items and scored on {sizes['test']:,} others, paired by "
            f"{fitted.paired_by}, at rank {rank}. Scores depend on the rank."
        ),
        Table(
            ["axes", "fitted", "shuffled pairs"],
            [[name, bracketed(scores.fitted[key]), bracketed(scores.shuffled[key])] for key, name in names.items()],
            "Held-out displacement",
            "The mean over pairs of models. Brackets are 95% intervals over items or, for shuffled pairs, the range "
            f"of {SHUFFLES} shuffles.",
        ),
        Curves(
            [
                Curve("fitted", axes, fitted.by_axis["fitted"]),
                Curve("one shuffle", axes, fitted.by_axis["shuffled"], control=True),
            ],
            "axis of the common space",
            "held-out correlation",
            "Agreement along each axis",
        ),
        *(
            [Heatmap(fitted.pairs, numbers, numbers, "model\\model", "Displacement by pair", limit=1)]
            if numbers[2:]
            else []
        ),
        *_probes(fitted),
        Table(
            ["model", "linear", "permuted", "RBF", "permuted"],
            [
                [n, *(number(figure, ".3f") for kernel in ("linear", "rbf") for figure in astuple(own[kernel]))]
                for n, own in zip(numbers, fitted.dependence, strict=True)
            ],
            "Dependence between the shared and the private part",
            "Normalised HSIC on held-out items. Whitening makes the linear one small by construction.",
        ),
    ]


def _probes(fitted: JointMetrics) -> list[Block]:
    warning = "Low agreement may be mere noise: a private direction is a capability only if a probe finds one there."
    if (probes := fitted.probes) is None:
        return [Note(f"{warning} With classes in a column 'label', one is fitted to each part.")]
    parts = ("shared", "private", "all")
    rows = [[str(n), *(with_interval(own[name], ".3f") for name in parts)] for n, own in enumerate(probes.models)]
    caption = f"Always guessing the commonest class scores {with_interval(probes.majority, '.3f')}. {warning}"
    return [Table(["model", *parts], rows, "Held-out accuracy of a linear probe for the label", caption)]
