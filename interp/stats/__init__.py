"""Intervals, splits and nulls."""

from interp.stats.bootstrap import mean_interval, percentile_interval, resampled_means, resampled_ratio
from interp.stats.donors import DonorSampler, class_codes
from interp.stats.estimates import Estimate, across_draws, clears, end_of, estimate_from, estimate_mean, estimate_ratio
from interp.stats.permutations import ALPHA, against_shuffles, calibrate, p_of_largest, p_value, with_shuffles
from interp.stats.ranking import Ranking
from interp.stats.splits import linked_groups, refuse_shared, split_groups, stated_split, with_validation

__all__ = ["calibrate", "mean_interval", "p_value", "refuse_shared", "split_groups"]
