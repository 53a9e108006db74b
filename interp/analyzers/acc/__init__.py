"""ACC++ circuit tracing (Franco, Tassis, Rohr and Crovella, arXiv:2602.13483), and the studies of its circuits."""

from interp.analyzers.acc.analyzer import ACC
from interp.analyzers.acc.autointerp.analyzer import Signals
from interp.analyzers.acc.circuit import CircuitGraph, PromptCircuit, head_counts, head_shares
from interp.analyzers.acc.edits.analyzer import SignalEdits
from interp.analyzers.acc.edits.edit import SignalEdit
from interp.analyzers.acc.families.analyzer import CircuitFamilies
from interp.analyzers.acc.traced import TracedCircuit
from interp.analyzers.acc.view import CircuitsResult

__all__ = ["ACC", "CircuitFamilies", "SignalEdit", "SignalEdits", "Signals"]
