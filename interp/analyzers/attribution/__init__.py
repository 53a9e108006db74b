"""Direct logit attribution."""

from interp.analyzers.attribution.analyzer import Attribution
from interp.analyzers.attribution.view import AttributionResult

__all__ = ["Attribution"]
