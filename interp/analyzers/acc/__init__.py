"""ACC++ circuit tracing (Franco, Tassis, Rohr and Crovella, arXiv:2602.13483)."""

from interp.analyzers.acc.analyzer import ACC
from interp.analyzers.acc.view import ACCResult

__all__ = ["ACC", "ACCResult"]
