"""Repeated random words: A B ... A is followed by B."""

from dataclasses import dataclass
from random import Random
from typing import ClassVar

from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import fill, read_data, single_tokens

_REPEATED = 3
"""The fewest words that are said again."""


@dataclass(frozen=True)
class Induction(Task):
    """A list of random words starts again, and the word that followed the first time comes next.

    The contrast is a later word of the list, so copying from the context at random scores zero. The corrupt
    text swaps the two.
    """

    length: int = 10
    """The words in the list."""

    name: ClassVar[str] = "induction"

    def drawer(self, model: Model) -> Draw:
        data = read_data("induction")
        if not _REPEATED + 2 <= self.length <= len(data["words"]):
            raise InterpError(
                f"induction.length is between {_REPEATED + 2} and {len(data['words'])}, not {self.length}."
            )
        words = single_tokens(model, data["words"])
        self.need(model, words, self.length, "words of one token")

        def draw(random: Random, _: bool) -> Prompt:
            listed = random.sample(words, self.length)
            b, c = sorted(random.sample(range(_REPEATED, self.length), 2))
            slots = {b - 1: "{A}", b: "{B}", c: "{C}"}
            first = [slots.get(index, word) for index, word in enumerate(listed)]
            template = " ".join([random.choice(data["templates"]), *first, *listed[:b]])
            text, spans = fill(template, {"A": listed[b - 1], "B": listed[b], "C": listed[c]})
            corrupt, corrupt_spans = fill(template, {"A": listed[b - 1], "B": listed[c], "C": listed[b]})
            return Prompt(text, f" {listed[b]}", f" {listed[c]}", corrupt, spans, corrupt_spans=corrupt_spans)

        return draw
