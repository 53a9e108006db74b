"""An SAE's features on prompts, and their examples in a corpus."""

from interp.analyzers.features.analyzer import SAEFeatures
from interp.analyzers.features.neurons import Neurons

__all__ = ["Neurons", "SAEFeatures"]
