"""Which items are fitted on and which are held out, so that no group and no copy of an input is on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt

from interp.analyzers.alignment.reading.features import ItemFeatures
from interp.errors import InterpError, counted
from interp.inputs import read_split
from interp.stats import Ints, leaked, linked_groups, split_groups

HeldOut = Annotated[float, Field(gt=0, lt=1)] | Annotated[StrictInt, Field(gt=0)] | None
"""A share of the items, or a number of them."""

MOST_HELD_OUT = 10_000
FEWEST_GROUPS = 5


@dataclass(frozen=True)
class Split:
    """The items that are fitted on, and those that are held out."""

    fit: Ints
    test: Ints
    groups: Ints
    """Of every item."""
    cautions: list[str]


def column(sides: Sequence[ItemFeatures], name: str) -> list[str] | None:
    """From the first source that has it."""
    return next((side.items.columns[name] for side in sides if name in side.items.columns), None)


def groups_of(sides: Sequence[ItemFeatures]) -> Ints:
    given = [side.items.columns["group"] for side in sides if "group" in side.items.columns]
    windows = [side.items.windows_of for side in sides if side.items.windows_of]
    return linked_groups(*(side.items.copies for side in sides), *given, *windows)


def split_items(sides: Sequence[ItemFeatures], held_out: float | None, seed: int) -> Split:
    """As a column `split` says, or else at random: by default a third is held out."""
    groups = groups_of(sides)
    count = len(groups)
    if held_out is None and (held := marked_test(sides)) is not None:
        if held.all() or not held.any():
            raise InterpError(
                "The column 'split' must have both train and test rows. Set `held_out` to split at random instead."
            )
        return divided(held, groups, seed)
    wanted = count / 3 if held_out is None else held_out * count if held_out < 1 else held_out
    if wanted >= count:
        raise InterpError(f"Too few items: there are {count:,}, so holding out {wanted:,.0f} leaves none to fit on.")
    wanted = min(wanted, MOST_HELD_OUT)
    return divided(split_groups(groups.tolist(), (count - wanted, wanted), seed) == 1, groups, seed)


def divided(held: NDArray[np.bool_], groups: Ints, seed: int) -> Split:
    """Published splits often share a few inputs, so such test items are left out rather than refused."""
    shared = leaked(groups.tolist(), np.where(held, "test", "train").tolist())
    fit, test = np.flatnonzero(~held), np.flatnonzero(held & ~shared)
    if (count := len(set(groups[test]))) < FEWEST_GROUPS:
        raise InterpError(
            f"Too few items: of {len(held):,} in {counted(len(set(groups)), 'group')}, "
            f"{counted(count, 'distinct one')} can be held out, and at least {FEWEST_GROUPS} are needed. Copies of an "
            "input count as one. A figure worth reporting takes hundreds."
        )
    caution = f"Left out: {counted(shared.sum(), 'test item')} with the input or the group of one that is fitted on."
    return Split(fit, sampled(test, MOST_HELD_OUT, seed), groups, [caution] if shared.any() else [])


def sampled(indexes: Ints, most: int, seed: int) -> Ints:
    if len(indexes) <= most:
        return indexes
    return np.sort(np.random.default_rng(seed).choice(indexes, most, replace=False))


def one_of_each(indexes: Ints, groups: Ints, most: int, seed: int) -> Ints:
    """Items of different groups, which a permutation may therefore exchange freely."""
    return sampled(indexes[np.sort(np.unique(groups[indexes], return_index=True)[1])], most, seed)


def marked_test(sides: Sequence[ItemFeatures]) -> NDArray[np.bool_] | None:
    """By the column `split`. Nothing is chosen by validation, so those items are fitted on."""
    if (names := column(sides, "split")) is None:
        return None
    return np.array([read_split(name, f"Item {index}") == "test" for index, name in enumerate(names)])
