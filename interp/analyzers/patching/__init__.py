"""Patching of heads, MLPs, neurons, features and the stream: exact sweeps, knockouts, and estimates from gradients."""

from interp.analyzers.patching.analyzers import ActivationPatching, PathPatching
from interp.analyzers.patching.attribution import AttributionPatching
from interp.analyzers.patching.attribution_view import AttributionPatchingResult
from interp.analyzers.patching.knockout import AttentionKnockout
from interp.analyzers.patching.view import PatchingResult

__all__ = ["ActivationPatching", "AttentionKnockout", "AttributionPatching", "PathPatching"]
