"""Which examples train, validate and test a probe, so that no group and no text is on two sides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.probes.examples import Example, digest
from interp.errors import InterpError
from interp.stats import linked_groups, split_groups

Indexes = NDArray[np.int64]
Fold = tuple[Indexes, Indexes]
"""The examples to fit on, and those to score."""
PARTS = ("training", "validation", "test")
_SHARES = (0.6, 0.15, 0.25)
_SPELLINGS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2}
_FEWEST = 2
"""Examples of each class in each part."""


@dataclass(frozen=True)
class Partition:
    examples: Sequence[Example]
    labels: NDArray[np.bool_]
    groups: Indexes
    """The given groups, joined where they share a text."""
    cautions: list[str]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Partition":
        given, texts = [example.group for example in examples], [example.identity for example in examples]
        if None in given and any(given):
            raise InterpError(
                f"{examples[given.index(None)].where}: the group is missing, though other rows have one. Give every "
                "row a group; one that is related to no other can have a group of its own."
            )
        cautions, keys = [], [texts, given] if given[0] is not None else [texts]
        if pair := _apart(
            examples, texts, given if given[0] is not None else [e.ids for e in examples], given[0] is None
        ):
            cautions.append(
                f"The same text appears more than once ({pair[0].where} and {pair[1].where})"
                f"{'' if given[0] is None else ', in different groups'}. Its copies were kept on one side of the split."
            )
        return cls(examples, np.array([example.label for example in examples]), linked_groups(*keys), cautions)

    def three_ways(self, seed: int) -> tuple[Indexes, Indexes, Indexes]:
        """60%, 15% and 25%, or as the column `split` says."""
        if (parts := self._given()) is None:
            parts = self._dealt(_SHARES, seed)
        elif not (parts == 1).any():
            training = np.flatnonzero(parts == 0)
            parts[training] = split_groups(self.groups[training].tolist(), _SHARES[:2], seed, self.labels[training])
        training, validation, test = (self._checked(parts == i, f"{name} set") for i, name in enumerate(PARTS))
        return training, validation, test

    def folds(self, count: int | None, seed: int) -> list[Fold]:
        """Cross-validation or, for None, one held-out half. A column `split` gives the one fold."""
        if (parts := self._given()) is not None or count is None:
            held = parts == 2 if parts is not None else self._dealt((1, 1), seed) == 1
            return [(self._checked(~held, "training set"), self._checked(held, "test set"))]
        parts = self._dealt([1] * count, seed)
        return [
            (np.flatnonzero(parts != i), self._checked(parts == i, f"fold {i + 1} of {count}")) for i in range(count)
        ]

    def sizes(self, **parts: Indexes) -> dict[str, dict[str, int]]:
        return {
            name: {"examples": len(i), "positive": int(self.labels[i].sum()), "groups": len(set(self.groups[i]))}
            for name, i in parts.items()
        }

    def remembered(self, fitted: Indexes) -> dict[str, Tensor]:
        """Hashes of the texts and groups fitted on, by which a later study stays apart from them."""
        examples = [self.examples[index] for index in fitted]
        found = {"texts": {e.identity for e in examples}, "groups": {e.group for e in examples if e.group is not None}}
        return {
            f"seen.{name}": torch.tensor(sorted(map(digest, keys)), dtype=torch.long) for name, keys in found.items()
        }

    def _dealt(self, shares: Sequence[float], seed: int) -> Indexes:
        for label in (True, False):
            held = self.labels == label
            name = "positive" if label else "negative"
            if held.sum() < _FEWEST * len(shares):
                raise InterpError(
                    f"Too few examples: {held.sum()} of the {len(held)} are {name}, and each of the {len(shares)} "
                    f"parts of the split needs at least {_FEWEST}. A figure worth reporting takes hundreds."
                )
            if (count := len(set(self.groups[held]))) < len(shares):
                raise InterpError(
                    f"Too few groups: the {name} examples lie in {count}, and a split into {len(shares)} parts keeps "
                    "each group, and each text's copies, whole. Add data, or use finer groups."
                )
        return split_groups(self.groups.tolist(), shares, seed, self.labels)

    def _given(self) -> Indexes | None:
        names = [example.reply.row.get("split") for example in self.examples]
        if not any(name is not None for name in names):
            return None
        for example, name in zip(self.examples, names, strict=True):
            if str(name).strip().lower() not in _SPELLINGS:
                raise InterpError(f"{example.where}: 'split' is train, validation or test, not {name or 'empty'!r}.")
        parts = [_SPELLINGS[str(name).strip().lower()] for name in names]
        for what, keys in (("text", [e.identity for e in self.examples]), ("group", [e.group for e in self.examples])):
            if keys[0] is not None and (pair := _apart(self.examples, keys, parts)):
                first, second = pair
                raise InterpError(
                    f"The same {what} is on both sides of the split: {first.where} ({first.reply.row['split']}) and "
                    f"{second.where} ({second.reply.row['split']}). Its score would not be held out. Remove one, or "
                    "drop the column 'split' to have the groups dealt at random."
                )
        if not {0, 2} <= set(parts):
            raise InterpError("The column 'split' must have both train and test rows. Drop it to split at random.")
        return np.array(parts)

    def _checked(self, held: NDArray[np.bool_], name: str) -> Indexes:
        positive, negative = int(self.labels[held].sum()), int((~self.labels[held]).sum())
        if min(positive, negative) < _FEWEST:
            raise InterpError(
                f"Too few examples: the {name} has {positive} positive and {negative} negative, and needs at least "
                f"{_FEWEST} of each. There are {len(held)} examples in {len(set(self.groups))} groups; add more."
            )
        return np.flatnonzero(held)


def _apart(
    examples: Sequence[Example], keys: Sequence[object], sides: Sequence[object], same: bool = False
) -> tuple[Example, Example] | None:
    """Two rows with one key whose sides differ or, with `same`, are equal."""
    first: dict[object, int] = {}
    for index, key in enumerate(keys):
        earlier = first.setdefault(key, index)
        if examples[earlier].index != examples[index].index and (sides[earlier] == sides[index]) == same:
            return examples[earlier], examples[index]
    return None
