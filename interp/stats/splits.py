"""Dividing examples so that no group is on two sides."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.errors import InterpError
from interp.inputs import PARTS, Row, read_splits
from interp.stats.donors import class_codes


def split_groups(
    groups: Sequence[Hashable], shares: Sequence[float], seed: int = 0, labels: ArrayLike | None = None
) -> NDArray[np.int64]:
    """Each example's part, from 0 to `len(shares) - 1`. Equal shares make folds.

    Groups are dealt in random order, each to the part that is furthest short of its share of the group's classes.
    """
    codes, wanted = class_codes(groups), np.asarray(shares, dtype=np.float64) / sum(shares)
    classes = np.zeros_like(codes) if labels is None else np.unique(np.asarray(labels), return_inverse=True)[1]
    sizes = np.zeros((codes.max() + 1, classes.max() + 1))
    np.add.at(sizes, (codes, classes), 1)
    sizes /= sizes.sum(0)
    held, parts = np.zeros((len(wanted), sizes.shape[1])), np.zeros(len(sizes), dtype=np.int64)
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        parts[group] = np.argmin((held + sizes[group] / 4) @ sizes[group] / wanted)
        held[parts[group]] += sizes[group]
    return parts[codes]


def linked_groups(*keys: Sequence[Hashable]) -> NDArray[np.int64]:
    """A group for each example, such that examples which share any one of these keys share a group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(keys[0])
    firsts = [np.unique(codes, return_index=True)[1][codes] for codes in map(class_codes, keys)]
    links = (np.tile(np.arange(count), len(keys)), np.concatenate(firsts))
    return connected_components(coo_array((np.ones(len(links[0])), links), (count, count)), directed=False)[1]


def stated_split(
    rows: Sequence[Row], keys: Mapping[str, Sequence[Hashable]], validates: bool = True
) -> list[str] | None:
    """Each row's part by the column `split`, if there is one. Rows that share any of the named keys must share a part.

    For a method that `validates` nothing, the validation rows are for training.
    """
    if (stated := read_splits(rows)) is None:
        return None
    parts: list[str] = [part if validates or part == "test" else "train" for part in stated]
    for what, own in keys.items():
        refuse_shared(own, parts, [row.where for row in rows], what)
    return parts


def split_parts(
    groups: Sequence[Hashable],
    shares: Sequence[float],
    seed: int,
    labels: Sequence[Hashable] | None = None,
    stated: Sequence[str] | None = None,
) -> list[str]:
    """Each row's part: `train` and `test` for two shares, with `validation` between them for three.

    Groups are dealt at random, unless the parts are `stated`. If those lack a validation part that is wanted, some
    training groups serve, in the ratio of the first two shares.
    """
    names = PARTS if len(shares) == len(PARTS) else PARTS[::2]
    if stated is None:
        return [
            names[part] for part in split_groups(groups, shares, seed, None if labels is None else np.array(labels))
        ]
    parts, training = list(stated), [index for index, part in enumerate(stated) if part == "train"]
    if training and "validation" in names and "validation" not in parts:
        own = None if labels is None else np.array([labels[index] for index in training])
        for index, part in zip(
            training, split_groups([groups[i] for i in training], shares[:2], seed, own), strict=True
        ):
            parts[index] = PARTS[part]
    return parts


def leaked(keys: Sequence[Hashable], parts: Sequence[str]) -> NDArray[np.bool_]:
    """Which test rows have the key of a training row."""
    trained = {key for key, part in zip(keys, parts, strict=True) if part == "train"}
    return np.array([part == "test" and key in trained for key, part in zip(keys, parts, strict=True)], dtype=bool)


def refuse_shared(keys: Sequence[Hashable], parts: Sequence[str], wheres: Sequence[str], what: str) -> None:
    """For a split that the user gave: refuse two rows that have one key, a `what`, and lie in different parts."""
    first: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if parts[earlier := first.setdefault(key, index)] != parts[index]:
            raise InterpError(
                f"The same {what} is on both sides of the split: {wheres[earlier]} ({parts[earlier]}) and "
                f"{wheres[index]} ({parts[index]}). Its score would not be held out. Remove one, or drop the column "
                "'split' to have the groups dealt at random."
            )
