"""Which of the target's items a shadow holds, and which of them a cast is trained and scored on."""

from dataclasses import dataclass

import numpy as np

from interp.analyzers.alignment.reading.features import ItemFeatures, Matrix
from interp.analyzers.alignment.reading.pairing import match, mismatch
from interp.analyzers.alignment.reading.splitting import Split, divided, groups_of, marked_test, split_items
from interp.stats import Ints, class_codes

_FEWEST_OUTSIDE = 50


@dataclass(frozen=True)
class CastData:
    """The target's features beside the shadow's, with their split."""

    target: ItemFeatures
    source: ItemFeatures
    rows: Ints
    """For each of the target's items, its row in the shadow, or -1."""
    split: Split
    classes: Ints | None
    by: str
    cautions: list[str]

    @classmethod
    def of(
        cls, target: ItemFeatures, source: ItemFeatures, held_out: float | None, fusion: bool, seed: int
    ) -> "CastData":
        """Labelled rows that the shadow lacks are the test, if the user names no other. Else part of the shadow is."""
        found = match(target, source)
        rows = np.array([-1 if row is None else row for row in found.rows])
        cached, lacking = np.flatnonzero(rows >= 0), int((rows < 0).sum())
        if 2 * len(cached) < min(len(rows), len(source.items)):  # neither is mostly a part of the other
            raise mismatch(target, source, found)
        cautions = list(found.cautions)
        chosen = held_out is not None or ((tested := marked_test([target])) is not None and tested[cached].any())
        if lacking >= _FEWEST_OUTSIDE and not (chosen or fusion) and _classes(target) is not None:
            target = target.take(range(len(rows)))
            split = divided(rows < 0, groups_of([target]), seed)
        else:
            if lacking:
                cautions.append(f"{lacking:,} of the {len(rows):,} rows are not in the shadow, and were left out.")
            target, rows = target.take(cached.tolist()), rows[cached]
            split = split_items([target, source.take(rows.tolist())], held_out, seed)
        return cls(target, source, rows, split, _classes(target), found.by, [*cautions, *split.cautions])

    def source_features(self) -> tuple[Matrix, Matrix | None]:
        """Of the items to fit on and, if the shadow has them, of those held out."""
        features, held = self.source.at().float(), self.rows[self.split.test]
        return features[self.rows[self.split.fit]], features[held] if (held >= 0).all() else None


def _classes(target: ItemFeatures) -> Ints | None:
    labels = target.items.columns.get("label", [])
    return class_codes(labels) if 2 <= len(set(labels)) < len(labels) else None
