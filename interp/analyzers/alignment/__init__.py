"""Comparing models through their features, and moving what one knows into another (Shang et al., 2026)."""

from interp.analyzers.alignment.carrying import Carry, FittedCarry
from interp.analyzers.alignment.casting.analyzer import Cast
from interp.analyzers.alignment.casting.fitted import FittedCast
from interp.analyzers.alignment.casting.shadow import FittedShadow, Shadow
from interp.analyzers.alignment.hierarchy import FittedHierarchy, Hierarchy
from interp.analyzers.alignment.joint.analyzer import JointAlignment
from interp.analyzers.alignment.joint.fitted import FittedJoint
from interp.analyzers.alignment.pair.analyzer import Alignment
from interp.analyzers.alignment.pair.fitted import FittedAlignment

__all__ = [
    "Alignment",
    "Carry",
    "Cast",
    "FittedAlignment",
    "FittedCarry",
    "FittedCast",
    "FittedHierarchy",
    "FittedJoint",
    "FittedShadow",
    "Hierarchy",
    "JointAlignment",
    "Shadow",
]
