"""An SAE's features on prompts, and their examples in a corpus."""

from interp.analyzers.features.analyzer import SAEFeatures
from interp.analyzers.features.view import FeaturesResult

__all__ = ["FeaturesResult", "SAEFeatures"]
