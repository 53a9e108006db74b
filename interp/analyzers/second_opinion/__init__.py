"""Four methods' views of the same heads. It runs them by name, and reads only their results."""

from interp.analyzers.second_opinion.analyzer import SecondOpinion

__all__ = ["SecondOpinion"]
