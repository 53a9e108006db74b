"""An SAE's features on prompts, and their examples in a corpus."""

from interp.analyzers.features.analyzer import SAEFeatures

__all__ = ["SAEFeatures"]
