"""Intervals, splits and nulls."""

from interp.stats.bootstrap import (
    Floats,
    Interval,
    Ints,
    mean_interval,
    percentile_interval,
    resampled_means,
    resampled_ratio,
)
from interp.stats.donors import DonorSampler, class_codes
from interp.stats.estimates import (
    Controlled,
    Estimate,
    across_draws,
    estimate_columns,
    estimate_from,
    estimate_mean,
    estimate_ratio,
)
from interp.stats.permutations import (
    ALPHA,
    Calibration,
    PermutationTest,
    against_shuffles,
    calibrate,
    p_of_largest,
    p_value,
    with_shuffles,
)
from interp.stats.ranking import Ranking
from interp.stats.splits import leaked, linked_groups, refuse_shared, split_groups, split_parts, stated_split

__all__ = ["calibrate", "mean_interval", "p_value", "refuse_shared", "split_groups"]
