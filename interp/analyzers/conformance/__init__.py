"""`interp.check_analyzer`: one test of the analyzer contract, for built-in analyzers and plug-ins alike."""

from interp.analyzers.conformance.checking import check_analyzer
from interp.analyzers.conformance.samples import sample_data, sample_model, sample_prompts

__all__ = ["check_analyzer", "sample_data", "sample_model", "sample_prompts"]
