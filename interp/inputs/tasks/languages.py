"""IOI in four languages, with the same names in all."""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, zip_longest
from random import Random
from typing import ClassVar, Literal, NamedTuple

from interp.engine import Model, Prompt
from interp.inputs.tasks.ioi import ioi_prompt
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import read_data, single_tokens

_LANGUAGES = ("English", "French", "Spanish", "German")


@dataclass(frozen=True)
class IOILanguages(Task):
    """Indirect object identification in English, French, Spanish and German, in turn."""

    language: Literal["English", "French", "Spanish", "German"] | None = None
    """Only this one."""

    name: ClassVar[str] = "ioi-languages"
    long_spans: ClassVar[tuple[str, ...]] = ("S1+1",)

    def prompts(self, model: Model) -> list[Prompt]:
        if self.language is not None:
            return super().prompts(model)
        # Each has a seed of its own: translations of one another would share their names, and so look too alike.
        parts = [
            replace(self, language=language, n=count, seed=len(_LANGUAGES) * self.seed + index).prompts(model)  # type: ignore[arg-type]
            for index, language in enumerate(_LANGUAGES)
            if (count := len(range(index, self.n, len(_LANGUAGES))))
        ]
        return [prompt for prompt in chain(*zip_longest(*parts)) if prompt is not None]

    def drawer(self, model: Model) -> Draw:
        data = read_data("ioi_languages")[self.language]
        names = single_tokens(model, [name for group in read_data("names").values() for name in group])
        self.need(model, names, 5, "names of one token")

        def draw(random: Random, abba: bool) -> Prompt:
            io, subject, *others = random.sample(names, 5)
            scene = {"place": random.choice(data["places"]), "object": random.choice(data["objects"])}
            return ioi_prompt(random.choice(data["templates"]), scene, abba, io, subject, others)

        return draw


class Template(NamedTuple):
    language: str
    number: int


def template_of(text: str) -> Template | None:
    """Which built-in IOI template a text was made from."""
    return next((template for pattern, template in _patterns() if pattern.fullmatch(text)), None)


@cache
def _patterns() -> list[tuple[re.Pattern[str], Template]]:
    """An English template that both tasks have goes by its number in `ioi`; the others are numbered after those."""
    templates = {language: data["templates"] for language, data in read_data("ioi_languages").items()}
    templates["English"] = [*read_data("ioi")["templates"], *templates["English"]]
    return [
        (re.compile(r"[\w' ]+".join(map(re.escape, re.split(r"\{\w+\}", text)))), Template(language, number))
        for language, texts in templates.items()
        for number, text in enumerate(texts)
    ]
