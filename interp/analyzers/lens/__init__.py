"""The logit lens."""

from interp.analyzers.lens.analyzer import Lens
from interp.analyzers.lens.view import LensResult

__all__ = ["Lens", "LensResult"]
