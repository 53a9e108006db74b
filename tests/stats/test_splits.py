import numpy as np
import pytest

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
