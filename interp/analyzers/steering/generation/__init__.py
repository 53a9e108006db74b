"""Generation with and without steers, side by side."""

from interp.analyzers.steering.generation.analyzer import Generate, check_generates

__all__ = ["Generate", "check_generates"]
