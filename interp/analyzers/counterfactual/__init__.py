"""What patching and ablation share: clean and corrupt pairs, metrics, templates and mean activations."""

from interp.analyzers.counterfactual.means import Means
from interp.analyzers.counterfactual.metrics import MetricScorer
from interp.analyzers.counterfactual.pairs import make_pairs

__all__ = ["Means", "MetricScorer", "make_pairs"]
