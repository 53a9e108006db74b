"""`interp fit hierarchy`: whether what a child concept adds to its parent is orthogonal to that parent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float
from pydantic import NonNegativeInt
from torch import Tensor

from interp.analyzers.alignment.cosines import Samples, centroids, cosine, estimates
from interp.analyzers.alignment.hierarchy_view import (
    COSINES,
    HierarchyFindings,
    HierarchyMetrics,
    ParentCosines,
    hierarchy_report,
)
from interp.analyzers.alignment.reading.features import ItemFeatures
from interp.analyzers.alignment.reading.pairing import paired
from interp.analyzers.alignment.reading.sources import open_features, requests_for
from interp.analyzers.alignment.reading.splitting import column
from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.settings import Names, checked
from interp.engine import Model, Pool
from interp.errors import InterpError, suggest
from interp.report import Block

_FEWEST_PARENTS = 3


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedHierarchy(Artifact[HierarchyFindings]):
    """`report["models"][0]["raw"]["own"]["variation_parent"]` is the first model's cos(c - p, p)."""

    def findings(self) -> list[Block]:
        return hierarchy_report(self.found)


@checked
@dataclass(frozen=True, kw_only=True)
class Hierarchy:
    """The parent-child orthogonality check, from the columns `label` and `parent`, beside unrelated parents."""

    targets: tuple[Any, ...] = ()
    """More models to check, or stores or matrices of their features."""
    sites: Names | None = None
    """One for all models, or one for each, the first model's first."""
    pools: tuple[Pool, ...] | Pool | None = None
    """One for all the models, or one for each."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "hierarchy"
    artifact_type: ClassVar[type] = FittedHierarchy

    def fit(self, model: Model | None, data: Any) -> FittedHierarchy:
        matched = paired(open_features(model, data, *requests_for([data, *self.targets], self.sites, self.pools)))
        sides = matched.sides
        classes, parents = _tree(sides)
        found = []
        for side in sides:
            vectors = centroids(side.at(), classes)
            spaces = {"raw": vectors, "centred": vectors - vectors.mean(0)}
            found.append({name: self._scores(space, parents) for name, space in spaces.items()})
        metrics = HierarchyMetrics(len(parents), len(set(parents.values())), found)
        return FittedHierarchy.of(
            replace(self, targets=tuple(side.describe() for side in sides[1:])),
            sides[0].origin,
            HierarchyFindings(metrics, [side.space for side in sides]),
            sites=sides[0].known_by,
            cautions=matched.cautions,
        )

    def _scores(self, vectors: Float[Tensor, "concept d"], parents: Mapping[int, int]) -> ParentCosines:
        """Each child meets up to 20 unrelated parents, each time with a sibling and an unrelated child at random."""
        random, families = np.random.default_rng(self.seed), _families(parents)
        rows = []
        for parent, children in families.items():
            strangers = [p for p in families if parent not in _line(p, parents) and p not in _line(parent, parents)]
            for child in children if strangers and children[1:] else ():
                siblings = [other for other in children if other != child]
                for stranger in random.permutation(strangers)[:20]:
                    rows.append((parent, child, random.choice(siblings), stranger, random.choice(families[stranger])))
        if len({row[0] for row in rows}) < _FEWEST_PARENTS:
            raise InterpError(f"Too few families: it takes {_FEWEST_PARENTS} unrelated parents with two children each.")
        own, c, sibling, unrelated, cousin = (vectors[list(indexes)] for indexes in zip(*rows, strict=True))
        units, samples = np.array(rows)[:, :1], dict[tuple[str, str], Samples]()
        for kind, p, other in (("own", own, sibling), ("unrelated", unrelated, cousin)):
            values = (cosine(c, p), cosine(c, other), cosine(c - p, p), cosine(c - p, sibling - p))
            samples |= {(kind, key): Samples(value, units) for key, value in zip(COSINES, values, strict=True)}
        found = estimates(samples, self.seed)
        return ParentCosines(*({key: found[kind, key] for key in COSINES} for kind in ("own", "unrelated")))


def _tree(sides: Sequence[ItemFeatures]) -> tuple[Any, dict[int, int]]:
    """Each item's concept, and each concept's parent."""
    labels, named = column(sides, "label"), column(sides, "parent")
    if labels is None or named is None:
        raise InterpError(
            "A hierarchy needs the columns 'label', each row's concept, and 'parent', which is empty at the top."
        )
    names, classes = np.unique(labels, return_inverse=True)
    codes, given = {name: code for code, name in enumerate(names.tolist())}, dict[str, str]()
    for label, parent in zip(labels, named, strict=True):
        if given.setdefault(label, parent) != parent:
            raise InterpError(f"{label!r:.60} has two parents, {given[label]!r:.60} and {parent!r:.60}. Choose one.")
        if parent and parent not in codes:
            raise InterpError(
                f"The parent {parent!r:.60} has no row of its own.{suggest(parent, codes)} Add one with that label: "
                "the mean of its children would be orthogonal to their differences almost by construction."
            )
    parents = {codes[label]: codes[parent] for label, parent in given.items() if parent}
    if circular := [child for child, parent in parents.items() if child in _line(parent, parents)]:
        raise InterpError(f"{str(names[circular[0]])!r:.60} is its own ancestor. Leave 'parent' empty at the top.")
    return classes, parents


def _families(parents: Mapping[int, int]) -> dict[int, list[int]]:
    families: dict[int, list[int]] = {}
    for child, parent in sorted(parents.items()):
        families.setdefault(parent, []).append(child)
    return families


def _line(concept: int, parents: Mapping[int, int]) -> list[int]:
    """It and its ancestors."""
    line = [concept]
    while line[-1] in parents and parents[line[-1]] not in line:
        line.append(parents[line[-1]])
    return line
