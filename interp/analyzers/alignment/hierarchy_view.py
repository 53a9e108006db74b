"""The findings of a hierarchy, and their report."""

from dataclasses import dataclass

from interp.analyzers.alignment.reading.features import FeatureSpace
from interp.report import Block, Note, Table, Verdict, with_interval
from interp.stats import Estimate

COSINES = {
    "child_parent": "cos(c, p)",
    "child_sibling": "cos(c, c')",
    "variation_parent": "cos(c - p, p)",
    "variation_sibling": "cos(c - p, c' - p)",
}
_JUDGED = "centred"


@dataclass(frozen=True)
class ParentCosines:
    """Each of `COSINES` with a child's own parent, and with unrelated ones."""

    own: dict[str, Estimate]
    unrelated: dict[str, Estimate]


@dataclass(frozen=True)
class HierarchyMetrics:
    children: int
    parents: int
    models: list[dict[str, ParentCosines]]
    """For each model, of its `raw` and its `centred` features."""


@dataclass(frozen=True)
class HierarchyFindings:
    metrics: HierarchyMetrics
    sides: list[FeatureSpace]


def hierarchy_report(fitted: HierarchyFindings) -> list[Block]:
    metrics = fitted.metrics
    blocks: list[Block] = [
        Note(
            f"{metrics.children:,} children c of {metrics.parents:,} parents p, with siblings c'. The claim is "
            "that cos(c - p, p) is near zero. The control puts an unrelated parent in place of p, and an unrelated "
            "child in that of c' in cos(c, c'). Intervals are 95%, over parents."
        )
    ]
    for side, found in zip(fitted.sides, metrics.models, strict=True):
        rows = [
            ["" if row else space, name, *(with_interval(one[key]) for one in (own.own, own.unrelated))]
            for space, own in found.items()
            for row, (key, name) in enumerate(COSINES.items())
        ]
        own, unrelated = (
            with_interval(one["variation_parent"]) for one in (found[_JUDGED].own, found[_JUDGED].unrelated)
        )
        blocks += [
            Note(f"In {side}, cos(c - p, p) of {_JUDGED} features is {own}; with unrelated parents, {unrelated}."),
            Table(["features", "cosine", "own parent", "unrelated"], rows, str(side)),
        ]
    note = (
        "Vectors of one length have cos(c - p, p) = -sqrt((1 - cos(c, p)) / 2), so for raw features that share a "
        "large mean it is near zero whatever p is. Centring takes away the mean of all the concepts."
    )
    beaten = {
        f"unrelated parents in {side}": _nearer_zero(found[_JUDGED])
        for side, found in zip(fitted.sides, metrics.models, strict=True)
    }
    first = metrics.models[0][_JUDGED]
    verdict = Verdict.over("the orthogonality to a child's own parent", beaten).comparing(
        "The cosine of what a child adds with a parent (0 is orthogonal)",
        {"its own": first.own["variation_parent"]},
        {"an unrelated one": first.unrelated["variation_parent"]},
    )
    return [verdict, *blocks, Note(note)]


def _nearer_zero(found: ParentCosines) -> bool:
    own, unrelated = found.own["variation_parent"], found.unrelated["variation_parent"]
    furthest = max(abs(own.at_least), abs(own.at_most))
    return unrelated.at_least > furthest or unrelated.at_most < -furthest
