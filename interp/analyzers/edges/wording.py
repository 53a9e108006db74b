"""The phrase that both results use for what was ablated."""

from interp.analyzers.result import Result


def replacement_label(result: Result) -> str:
    """Completes "every edge ..."."""
    if sides := result["mean_over"]:
        count = len(result["templates"])
        return f"set to its mean over the {sides[0]} prompts of the same template ({count} template(s))"
    return "set to zero" if result.settings["replacement"] == "zero" else "taken from the corrupt prompt"
