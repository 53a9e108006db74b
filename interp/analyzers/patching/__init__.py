"""Activation patching and path patching: exact sweeps over heads, MLPs and the residual stream."""

from interp.analyzers.patching.analyzers import ActivationPatching, PathPatching
from interp.analyzers.patching.view import PatchingResult

__all__ = ["ActivationPatching", "PathPatching"]
