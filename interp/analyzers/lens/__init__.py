"""The logit lens."""

from interp.analyzers.lens.analyzer import Lens

__all__ = ["Lens"]
