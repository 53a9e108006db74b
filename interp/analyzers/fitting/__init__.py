"""What analyzers that learn from data share: corpus windows, the training step and adjustable steers."""

from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.fitting.training import GradientDescent
from interp.analyzers.fitting.windows import Corpus

__all__ = ["Adjustable", "Corpus", "GradientDescent"]
