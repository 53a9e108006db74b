import numpy as np
import pytest

from interp.stats import leaked, split_parts
from interp.stats.splits import linked_groups, split_groups


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_each_class_gets_its_shares(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(400, size=1000)
    labels = (groups < 60) ^ (random.random(1000) < 0.05)
    parts = split_groups(groups.tolist(), (0.6, 0.15, 0.25), seed, labels)
    assert len(set(zip(groups, parts, strict=True))) == len(set(groups))
    for side in (labels, ~labels):
        assert np.bincount(parts[side]) / side.sum() == pytest.approx([0.6, 0.15, 0.25], abs=0.03)
    assert (parts != split_groups(groups.tolist(), (0.6, 0.15, 0.25), seed + 1, labels)).mean() > 0.3


def test_examples_that_share_any_key_are_linked_through_chains():
    assert linked_groups("aabbcd", [1, 2, 2, 3, 4, 5]).tolist() == [0, 0, 0, 0, 1, 2]


def test_a_stated_split_gives_its_validation_part_from_whole_training_groups():
    groups, stated = [index // 2 for index in range(48)], ["train"] * 40 + ["test"] * 8
    parts = split_parts(groups, (0.6, 0.2, 0.2), seed=0, stated=stated)
    assert (parts.count("train"), parts.count("validation"), parts[40:]) == (30, 10, ["test"] * 8)
    assert parts[::2] == parts[1::2]
    assert split_parts(groups, (0.8, 0.2), seed=0, stated=stated) == stated


def test_only_test_rows_with_a_training_rows_key_are_leaked():
    assert leaked("aabcc", ["train", "test", "test", "validation", "test"]).tolist() == [
        False,
        True,
        False,
        False,
        False,
    ]
