"""Intervals, splits and nulls."""

from interp.stats.bootstrap import Interval, mean_interval, percentile_interval, resampled_means
from interp.stats.donors import Donors, class_codes
from interp.stats.estimates import Estimate, estimate_mean, estimate_ratio
from interp.stats.permutations import calibrate, p_value
from interp.stats.ranking import Ranking
from interp.stats.splits import linked_groups, refuse_shared, split_groups

__all__ = [
    "Donors",
    "Estimate",
    "Interval",
    "Ranking",
    "calibrate",
    "class_codes",
    "estimate_mean",
    "estimate_ratio",
    "linked_groups",
    "mean_interval",
    "p_value",
    "percentile_interval",
    "refuse_shared",
    "resampled_means",
    "split_groups",
]
