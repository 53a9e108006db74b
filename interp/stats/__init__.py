"""Intervals and nulls."""

from interp.stats.bootstrap import Interval, mean_interval, percentile_interval, resampled_means

__all__ = ["Interval", "mean_interval", "percentile_interval", "resampled_means"]
