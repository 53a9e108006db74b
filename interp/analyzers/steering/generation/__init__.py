"""Generation with and without steers, side by side."""

from interp.analyzers.steering.generation.analyzer import Generate

__all__ = ["Generate"]
