"""The task of Hanna, Liu and Variengien 2023, with our own nouns and three more templates."""

from dataclasses import dataclass
from random import Random
from typing import ClassVar

from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import fill, read_data, single_tokens

_CENTURIES = range(11, 18)
_YEARS = [f"{year:02}" for year in range(100)]
_EARLIEST = "01"
"""The corrupt start, after which nearly any year may follow. Years that end in 00 tend to be one token."""


@dataclass(frozen=True)
class GreaterThan(Task):
    """A span of years must end after it starts: every later two-digit year against every other."""

    name: ClassVar[str] = "greater-than"

    def drawer(self, model: Model) -> Draw:
        data = read_data("greater_than")
        nouns = single_tokens(model, data["nouns"])
        starts = [
            (str(century), year)
            for century in _CENTURIES
            if _spelling(model, f"{century}{_EARLIEST}") == [str(century), _EARLIEST]
            for year in range(2, 99)
            if _spelling(model, f"{century}{_YEARS[year]}") == [str(century), _YEARS[year]]
        ]
        if not starts:
            raise InterpError(
                f"The task {self.name} needs a year to be two tokens, as in ['17', '32'], but the tokenizer of "
                f"{model.name} spells 1732 as {_spelling(model, '1732')}. Use another task, or a model such as gpt2."
            )
        self.need(model, nouns, 1, "noun of one token")

        def draw(random: Random, _: bool) -> Prompt:
            template, (century, year) = random.choice(data["templates"]), random.choice(starts)
            words = {"noun": random.choice(nouns), "XX": century, "END": century}
            text, spans = fill(template, words | {"YY": _YEARS[year]})
            corrupt, corrupt_spans = fill(template, words | {"YY": _EARLIEST})
            return Prompt(text, _YEARS[year + 1 :], _YEARS[: year + 1], corrupt, spans, corrupt_spans=corrupt_spans)

        return draw


def _spelling(model: Model, year: str) -> list[str]:
    vocabulary = model.vocabulary
    ids = vocabulary.encode(f"year {year}")[len(vocabulary.encode("year")) :]
    return [token.strip() for token in vocabulary.tokens(ids) if token.strip()]
