"""Gendered pronouns."""

from dataclasses import dataclass
from random import Random
from typing import ClassVar

from interp.engine import Model, Prompt
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import fill, read_data, single_tokens


@dataclass(frozen=True)
class Pronouns(Task):
    """The pronoun that usually goes with a first name: " she" against " he", or the reverse."""

    name: ClassVar[str] = "pronouns"

    def drawer(self, model: Model) -> Draw:
        templates, listed = read_data("pronouns")["templates"], read_data("names")
        names = {" she": single_tokens(model, listed["female"]), " he": single_tokens(model, listed["male"])}
        self.need(model, min(names.values(), key=len), 1, "female and male name of one token")

        def draw(random: Random, female: bool) -> Prompt:
            answer, contrast = (" she", " he") if female else (" he", " she")
            template = random.choice(templates)
            text, spans = fill(template, {"name": random.choice(names[answer])})
            corrupt, corrupt_spans = fill(template, {"name": random.choice(names[contrast])})
            return Prompt(text, answer, contrast, corrupt, spans, corrupt_spans=corrupt_spans)

        return draw
