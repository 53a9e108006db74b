"""Direct logit attribution."""

from interp.analyzers.attribution.analyzer import Attribution

__all__ = ["Attribution"]
