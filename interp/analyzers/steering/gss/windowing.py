"""Cuts texts into windows, and finds those that the model reproduces."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from interp.analyzers.steering.passages import Passage, windows
from interp.analyzers.steering.scoring import Scores, score_plainly
from interp.engine import Model
from interp.errors import InterpError


@dataclass(frozen=True)
class TextWindow:
    """A window of one text, with the index of its first token."""

    text: int
    first: int
    """The index of its first token in that text."""
    passage: Passage


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """A window is memorised if greedy decoding from its first `prefix` tokens gives the next `continuation`."""

    prefix: PositiveInt = 32
    continuation: PositiveInt = 32
    stride: PositiveInt = 16

    def audit(self, model: Model, texts: Sequence[Sequence[int]]) -> tuple[list[TextWindow], Scores]:
        lead, length = model.vocabulary.lead, self.prefix + self.continuation
        if model.vocabulary.context and len(lead) + length > model.vocabulary.context:
            raise InterpError(
                f"A window of {len(lead) + length} tokens does not fit this model's context of "
                f"{model.vocabulary.context}. Lower `prefix` or `continuation`."
            )
        found = [
            TextWindow(index, first, passage)
            for index, ids in enumerate(texts)
            for first, passage in windows(ids, self.prefix, self.continuation, self.stride, lead)
        ]
        if not found:
            raise InterpError(
                f"The longest text has {max(map(len, texts))} tokens, and a window needs {length}. Put each document "
                "in one row (in a .txt file every line is a row), or lower `prefix` and `continuation`."
            )
        return found, score_plainly(model, [window.passage for window in found])

    def too_short(self, texts: Sequence[Sequence[int]]) -> list[str]:
        """A caution, if some texts give no window."""
        length = self.prefix + self.continuation
        short = sum(len(ids) < length for ids in texts)
        return [f"{short} of {len(texts)} texts have fewer than {length} tokens, and were not tested."] if short else []
