"""Directions from paired prompts: steering, ablation, dimensionality and transfer between levels of a factor."""

from interp.analyzers.steering.contrast.analyzer import Contrast

__all__ = ["Contrast"]
