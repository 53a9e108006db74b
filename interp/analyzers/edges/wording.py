"""The phrase that both results use for what was ablated."""

from interp.analyzers.means import mean_label
from interp.analyzers.result import Result


def replacement_label(result: Result) -> str:
    """Completes "every edge ..."."""
    if sides := result["mean_over"]:
        return f"set to {mean_label(sides, result['templates'])}"
    return "set to zero" if result.settings["replacement"] == "zero" else "taken from the corrupt prompt"
