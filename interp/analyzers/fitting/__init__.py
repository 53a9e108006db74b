"""What analyzers that learn from data share: activations, corpus windows, examples, training and steers."""

from interp.analyzers.fitting.activations import Stretch, TokenActivations, pooled_activations
from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.fitting.examples import TopExamples
from interp.analyzers.fitting.training import GradientDescent
from interp.analyzers.fitting.windows import Corpus

__all__ = [
    "Adjustable",
    "Corpus",
    "GradientDescent",
    "Stretch",
    "TokenActivations",
    "TopExamples",
    "pooled_activations",
]
