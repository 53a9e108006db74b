"""What an analyzer is, what it is given, and what it returns. Each method has a folder here."""

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.protocol import Analyzer, Fitter
from interp.analyzers.base.result import Result
from interp.analyzers.base.resuming import depends_on, resumable, resumable_call, resumable_loop
from interp.analyzers.base.settings import checked
from interp.progress import progress_bar

__all__ = [
    "Analyzer",
    "Artifact",
    "Data",
    "Fitter",
    "Result",
    "checked",
    "depends_on",
    "progress_bar",
    "require_model",
    "resumable",
    "resumable_call",
    "resumable_loop",
]
