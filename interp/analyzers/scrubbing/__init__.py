"""Causal scrubbing."""

from interp.analyzers.scrubbing.analyzer import Scrubbing
from interp.analyzers.scrubbing.hypothesis import Claim

__all__ = ["Claim", "Scrubbing"]
