"""DashAttention (Huang et al., arXiv 2605.18753) inside a model: swap it in, tune it, and see what it skips."""

from interp.analyzers.dash_attention.analyzer import DashRouting
from interp.analyzers.dash_attention.calibration import calibrate
from interp.analyzers.dash_attention.edit import DashAttention

__all__ = ["DashAttention", "DashRouting", "calibrate"]
