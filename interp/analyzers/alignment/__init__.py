"""Comparing models through their features, and moving what one knows into another (Shang et al., 2026)."""

from interp.analyzers.alignment.carrying import Carry
from interp.analyzers.alignment.casting.analyzer import Cast
from interp.analyzers.alignment.casting.shadow import Shadow
from interp.analyzers.alignment.hierarchy import Hierarchy
from interp.analyzers.alignment.joint.analyzer import JointAlignment
from interp.analyzers.alignment.pair.analyzer import Alignment

__all__ = ["Alignment", "Carry", "Cast", "Hierarchy", "JointAlignment", "Shadow"]
