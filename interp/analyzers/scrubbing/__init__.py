"""Causal scrubbing."""

from interp.analyzers.scrubbing.analyzer import Scrubbing
from interp.analyzers.scrubbing.hypothesis import Claim
from interp.analyzers.scrubbing.view import ScrubbingResult

__all__ = ["Claim", "Scrubbing", "ScrubbingResult"]
