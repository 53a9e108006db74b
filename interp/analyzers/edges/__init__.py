"""The edge level: any set of edges ablated in one pass, edge attribution patching, and faithfulness."""

from interp.analyzers.edges.circuits import AblateEdges, Circuit
from interp.analyzers.edges.eap import EAP
from interp.analyzers.edges.eap_view import EAPResult
from interp.analyzers.edges.faithfulness import Faithfulness
from interp.analyzers.edges.faithfulness_view import CircuitFindings
from interp.analyzers.edges.graph import EdgeGraph

__all__ = ["EAP", "AblateEdges", "Circuit", "EdgeGraph", "Faithfulness"]
