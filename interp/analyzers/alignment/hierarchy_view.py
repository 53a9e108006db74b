"""The report of a hierarchy."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.alignment.reading.features import titled
from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Note, Table, Verdict, with_interval

COSINES = {
    "child_parent": "cos(c, p)",
    "child_sibling": "cos(c, c')",
    "variation_parent": "cos(c - p, p)",
    "variation_sibling": "cos(c - p, c' - p)",
}
_JUDGED = "centred"


def hierarchy_report(fitted: Artifact) -> list[Block]:
    blocks: list[Block] = [
        Note(
            f"{fitted['children']:,} children c of {fitted['parents']:,} parents p, with siblings c'. The claim is "
            "that cos(c - p, p) is near zero. The control puts an unrelated parent in place of p, and an unrelated "
            "child in that of c' in cos(c, c'). Intervals are 95%, over parents."
        )
    ]
    for side, found in zip(fitted["sides"], fitted["models"], strict=True):
        rows = [
            ["" if row else space, name, *(with_interval(own[kind][key]) for kind in ("own", "unrelated"))]
            for space, own in found.items()
            for row, (key, name) in enumerate(COSINES.items())
        ]
        own, unrelated = (with_interval(found[_JUDGED][kind]["variation_parent"]) for kind in ("own", "unrelated"))
        blocks += [
            Note(
                f"In {titled(side)}, cos(c - p, p) of {_JUDGED} features is {own}; with unrelated parents, {unrelated}."
            ),
            Table(["features", "cosine", "own parent", "unrelated"], rows, titled(side)),
        ]
    note = (
        "Vectors of one length have cos(c - p, p) = -sqrt((1 - cos(c, p)) / 2), so for raw features that share a "
        "large mean it is near zero whatever p is. Centring takes away the mean of all the concepts."
    )
    beaten = {
        f"unrelated parents in {titled(side)}": _nearer_zero(found[_JUDGED])
        for side, found in zip(fitted["sides"], fitted["models"], strict=True)
    }
    return [Verdict.over("the orthogonality to a child's own parent", beaten), *blocks, Note(note)]


def _nearer_zero(found: Mapping[str, Any]) -> bool:
    own, unrelated = (found[kind]["variation_parent"] for kind in ("own", "unrelated"))
    furthest = max(abs(own["low"]), abs(own["high"]))
    return unrelated["low"] > furthest or unrelated["high"] < -furthest
