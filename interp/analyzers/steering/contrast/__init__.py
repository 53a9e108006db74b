"""Directions from paired prompts: steering, ablation, dimensionality and transfer between levels of a factor."""

from interp.analyzers.steering.contrast.analyzer import Contrast
from interp.analyzers.steering.contrast.fitted import FittedContrast

__all__ = ["Contrast", "FittedContrast"]
