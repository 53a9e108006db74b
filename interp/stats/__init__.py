"""Intervals, splits and nulls."""

from interp.stats.bootstrap import Interval, mean_interval, percentile_interval, resampled_means, resampled_ratio
from interp.stats.donors import Donors, class_codes
from interp.stats.estimates import Estimate, estimate_from, estimate_mean, estimate_ratio
from interp.stats.permutations import against_shuffles, calibrate, p_value, with_shuffles
from interp.stats.ranking import Ranking
from interp.stats.splits import linked_groups, refuse_shared, split_groups

__all__ = [
    "Donors",
    "Estimate",
    "Interval",
    "Ranking",
    "against_shuffles",
    "calibrate",
    "class_codes",
    "estimate_from",
    "estimate_mean",
    "estimate_ratio",
    "linked_groups",
    "mean_interval",
    "p_value",
    "percentile_interval",
    "refuse_shared",
    "resampled_means",
    "resampled_ratio",
    "split_groups",
    "with_shuffles",
]
