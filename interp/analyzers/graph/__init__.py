"""Attribution graphs (Ameisen et al. 2025), over neurons or transcoder features, with ACC++ for their heads."""

from interp.analyzers.graph.analyzer import AttributionGraph

__all__ = ["AttributionGraph"]
