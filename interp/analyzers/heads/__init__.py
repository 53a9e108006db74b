"""Attention heads: their patterns, what kind each is, and their OV and QK circuits."""

from interp.analyzers.heads.analyzer import Heads

__all__ = ["Heads"]
