"""The report of a joint alignment."""

from interp.analyzers.alignment.cosines import bracketed
from interp.analyzers.alignment.joint.agreement import SHUFFLES
from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Curve, Curves, Heatmap, Note, Table, Verdict, number, with_interval


def joint_report(fitted: Artifact) -> list[Block]:
    sizes, rank, part, scores = (fitted[key] for key in ("sizes", "rank", "part", "scores"))
    numbers = [str(index) for index in range(len(fitted["models"]))]
    names = {
        "shared": f"shared: first {part}",
        "private": f"private: last {part}",
        "gap": "shared minus private",
        "all": f"all {rank}",
    }
    axes = list(range(1, rank + 1))
    beaten = {"shuffled pairs": scores["fitted"]["all"]["low"] > scores["shuffled"]["all"]["max"]}
    return [
        Verdict.over("the models' agreement", beaten),
        Table(["model", ""], [[n, titled(side)] for n, side in zip(numbers, fitted["models"], strict=True)]),
        Note(
            f"Fitted on {sizes['train']:,} items and scored on {sizes['test']:,} others, paired by "
            f"{fitted['paired_by']}, at rank {rank}. Scores depend on the rank."
        ),
        Table(
            ["axes", "fitted", "shuffled pairs"],
            [[name, *(bracketed(scores[c][key]) for c in ("fitted", "shuffled"))] for key, name in names.items()],
            "Held-out displacement",
            "The mean over pairs of models. Brackets are 95% intervals over items or, for shuffled pairs, the range "
            f"of {SHUFFLES} shuffles.",
        ),
        Curves(
            [
                Curve("fitted", axes, fitted["by_axis"]["fitted"]),
                Curve("one shuffle", axes, fitted["by_axis"]["shuffled"], control=True),
            ],
            "axis of the common space",
            "held-out correlation",
            "Agreement along each axis",
        ),
        *(
            [Heatmap(fitted["pairs"], numbers, numbers, "model", "Displacement by pair", limit=1)]
            if numbers[2:]
            else []
        ),
        *_probes(fitted),
        Table(
            ["model", "linear", "permuted", "RBF", "permuted"],
            [
                [n, *(number(own[kernel][key], ".3f") for kernel in ("linear", "rbf") for key in ("value", "permuted"))]
                for n, own in zip(numbers, fitted["dependence"], strict=True)
            ],
            "Dependence between the shared and the private part",
            "Normalised HSIC on held-out items. Whitening makes the linear one small by construction.",
        ),
    ]


def _probes(fitted: Artifact) -> list[Block]:
    warning = "Low agreement may be mere noise: a private direction is a capability only if a probe finds one there."
    if (probes := fitted["probes"]) is None:
        return [Note(f"{warning} With classes in a column 'label', one is fitted to each part.")]
    parts = ("shared", "private", "all")
    rows = [[str(n), *(with_interval(own[name], ".3f") for name in parts)] for n, own in enumerate(probes["models"])]
    caption = f"Always guessing the commonest class scores {with_interval(probes['majority'], '.3f')}. {warning}"
    return [Table(["model", *parts], rows, "Held-out accuracy of a linear probe for the label", caption)]
