"""Generation with and without steers, side by side."""

from interp.analyzers.steering.generation.analyzer import Generate
from interp.analyzers.steering.generation.view import GenerationResult

__all__ = ["Generate", "GenerationResult"]
