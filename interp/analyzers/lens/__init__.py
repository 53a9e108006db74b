"""The logit lens, the tuned lens, the Jacobian lens and Patchscopes."""

from interp.analyzers.lens.analyzer import Lens
from interp.analyzers.lens.jacobian import FittedJacobianLens, JacobianLens
from interp.analyzers.lens.patchscopes import Patchscopes
from interp.analyzers.lens.tuned import TunedLens

__all__ = ["JacobianLens", "Lens", "Patchscopes", "TunedLens"]
