"""Intervals, splits and nulls."""

from interp.stats.bootstrap import Interval, mean_interval, percentile_interval, resampled_means, resampled_ratio
from interp.stats.donors import DonorSampler, class_codes
from interp.stats.estimates import Estimate, across_draws, clears, end_of, estimate_from, estimate_mean, estimate_ratio
from interp.stats.permutations import ALPHA, against_shuffles, calibrate, p_of_largest, p_value, with_shuffles
from interp.stats.ranking import Ranking
from interp.stats.splits import linked_groups, refuse_shared, split_groups

__all__ = [
    "ALPHA",
    "DonorSampler",
    "Estimate",
    "Interval",
    "Ranking",
    "across_draws",
    "against_shuffles",
    "calibrate",
    "class_codes",
    "clears",
    "end_of",
    "estimate_from",
    "estimate_mean",
    "estimate_ratio",
    "linked_groups",
    "mean_interval",
    "p_of_largest",
    "p_value",
    "percentile_interval",
    "refuse_shared",
    "resampled_means",
    "resampled_ratio",
    "split_groups",
    "with_shuffles",
]
