"""What an analyzer is, how one is found by name, and what it returns. Each method has a folder here."""

from interp.analyzers.protocol import Analyzer
from interp.analyzers.result import Result

__all__ = ["Analyzer", "Result"]
