"""Which examples train, validate and test a probe, so that no group and no text is on two sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.probes.data.examples import Example, digest
from interp.errors import InterpError
from interp.inputs import PARTS, Row, read_groups
from interp.stats import Ints, linked_groups, split_groups, split_parts, stated_split
from interp.store import Omittable

HeldOutFold = tuple[Ints, Ints]
"""The examples to fit on, and those to score."""
_SHARES = (0.6, 0.15, 0.25)
_FEWEST = 2
"""Examples of each class in each part."""


@dataclass(frozen=True)
class ClassBalance:
    """How many examples of each class a part of the split has, in how many groups."""

    positive: int
    negative: int
    groups: int


@dataclass(frozen=True, kw_only=True)
class SplitSizes:
    """The size and balance of each part."""

    sizes: dict[str, int]
    balance: dict[str, ClassBalance]
    folds: Omittable[int] = None


@dataclass(frozen=True)
class Partition:
    """Divides examples into training, validation and test sets by group."""

    examples: Sequence[Example]
    labels: NDArray[np.bool_]
    groups: Ints
    """The given groups, joined where they share a text."""
    cautions: list[str]

    @classmethod
    def of(cls, examples: Sequence[Example], windows_of: Sequence[int] | None = None) -> "Partition":
        """`windows_of` is the data's."""
        given, texts = read_groups(_rows(examples)), [example.identity for example in examples]
        keys: list[Sequence[Any]] = [texts, *([given] if given else [])]
        keys += [[windows_of[example.index] for example in examples]] if windows_of else []
        cautions = []
        if pair := _apart(examples, texts, given or [e.ids for e in examples], same=given is None):
            cautions.append(
                f"The same text appears more than once ({pair[0].where} and {pair[1].where})"
                f"{'' if given is None else ', in different groups'}. Its copies were kept on one side of the split."
            )
        return cls(examples, np.array([example.label for example in examples]), linked_groups(*keys), cautions)

    def three_ways(self, seed: int, labelled: bool = True) -> tuple[Ints, Ints, Ints]:
        """60%, 15% and 25%, or as the column `split` says."""
        if (stated := self._stated()) is None and labelled:
            self._check_divisible(_SHARES)
        labels = self.labels.tolist() if labelled or stated else None
        parts = np.array(split_parts(self.groups.tolist(), _SHARES, seed, labels, stated))
        training, validation, test = (self._checked(parts == name, f"{name} set", labelled) for name in PARTS)
        return training, validation, test

    def folds(self, count: int | None, seed: int, usual: int | None = None) -> list[HeldOutFold]:
        """Cross-validation in `count` folds. For None, the one fold that a column `split` gives, or else the `usual`
        count, or else one held-out half."""
        given = self._stated() if count is None else None
        if given is not None or (count := count or usual) is None:
            held = np.array(given) == "test" if given is not None else self._dealt((1, 1), seed) == 1
            return [(self._checked(~held, "train set"), self._checked(held, "test set"))]
        parts = self._dealt([1] * count, seed)
        return [
            (np.flatnonzero(parts != i), self._checked(parts == i, f"fold {i + 1} of {count}")) for i in range(count)
        ]

    def counted(self, **parts: Ints) -> SplitSizes:
        balance = {
            name: ClassBalance(
                int(self.labels[part].sum()), int((~self.labels[part]).sum()), len(set(self.groups[part]))
            )
            for name, part in parts.items()
        }
        return SplitSizes(sizes={name: len(part) for name, part in parts.items()}, balance=balance)

    def remembered(self, fitted: Ints) -> dict[str, Tensor]:
        """Hashes of the texts and groups fitted on, by which a later study stays apart from them."""
        examples = [self.examples[index] for index in fitted]
        found = {"texts": {e.identity for e in examples}, "groups": {e.group for e in examples if e.group is not None}}
        return {
            f"seen.{name}": torch.tensor(sorted(map(digest, keys)), dtype=torch.long) for name, keys in found.items()
        }

    def _dealt(self, shares: Sequence[float], seed: int) -> Ints:
        self._check_divisible(shares)
        return split_groups(self.groups.tolist(), shares, seed, self.labels)

    def _check_divisible(self, shares: Sequence[float]) -> None:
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

    def _stated(self) -> list[str] | None:
        keys = {"text": [example.identity for example in self.examples], "group": self.groups.tolist()}
        if (parts := stated_split(_rows(self.examples), keys)) and not {"train", "test"} <= set(parts):
            raise InterpError("The column 'split' must have both train and test rows. Drop it to split at random.")
        return parts

    def _checked(self, held: NDArray[np.bool_], name: str, labelled: bool = True) -> Ints:
        if not labelled:
            if held.sum() < _FEWEST:
                raise InterpError(f"Too few texts: the {name} has {held.sum()}. Add more, in more groups.")
            return np.flatnonzero(held)
        positive, negative = int(self.labels[held].sum()), int((~self.labels[held]).sum())
        if min(positive, negative) < _FEWEST:
            raise InterpError(
                f"Too few examples: the {name} has {positive} positive and {negative} negative, and needs at least "
                f"{_FEWEST} of each. There are {len(held)} examples in {len(set(self.groups))} groups; add more."
            )
        return np.flatnonzero(held)


def _rows(examples: Sequence[Example]) -> list[Row]:
    return [Row(dict(example.reply.row), example.where) for example in examples]


def _apart(
    examples: Sequence[Example], keys: Sequence[object], sides: Sequence[object], same: bool
) -> tuple[Example, Example] | None:
    """Two rows with one key whose sides differ or, with `same`, are equal."""
    first: dict[object, int] = {}
    for index, key in enumerate(keys):
        earlier = first.setdefault(key, index)
        if examples[earlier].index != examples[index].index and (sides[earlier] == sides[index]) == same:
            return examples[earlier], examples[index]
    return None
