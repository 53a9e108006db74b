"""What an analyzer is, what it is given, and what it returns. Each method has a folder here."""

from interp.analyzers.artifact import Artifact
from interp.analyzers.data import Data, needed
from interp.analyzers.protocol import Analyzer, Fitter
from interp.analyzers.result import Result
from interp.analyzers.resuming import depends_on, resumable, resumable_call, resumable_loop
from interp.analyzers.settings import checked
from interp.progress import progress_bar

__all__ = [
    "Analyzer",
    "Artifact",
    "Data",
    "Fitter",
    "Result",
    "checked",
    "depends_on",
    "needed",
    "progress_bar",
    "resumable",
    "resumable_call",
    "resumable_loop",
]
