import numpy as np

from interp.stats.donors import DonorSampler


def test_every_allowed_donor_is_drawn_equally_often_and_no_other():
    classes, identities = "abacabaab", [0, 1, 2, 3, 0, 4, 5, 6, 1]
    donors, random = DonorSampler(classes, identities), np.random.default_rng(0)
    for row in range(len(classes)):
        allowed = [i for i in range(len(classes)) if classes[i] == classes[row] and identities[i] != identities[row]]
        assert donors.counts[row] == len(allowed)
        if allowed:
            drawn, times = np.unique(donors.draw([row] * 4000, random), return_counts=True)
            assert drawn.tolist() == allowed
            np.testing.assert_allclose(times / 4000, 1 / len(allowed), atol=0.03)
