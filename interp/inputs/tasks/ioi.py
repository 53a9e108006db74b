"""The task of Wang et al. 2022 (arXiv 2211.00593), with our own templates and words."""

import re
from dataclasses import dataclass
from random import Random
from typing import ClassVar, Literal

from interp.engine import Model, Prompt
from interp.errors import InterpError
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import Spans, fill, read_data, single_tokens


@dataclass(frozen=True)
class IOI(Task):
    """Indirect object identification: of two names, the one that was not repeated comes next."""

    corruption: Literal["abc", "flip", "subject"] = "abc"
    """`abc`: three unrelated names. `flip`: S2 becomes the indirect object. `subject`: S2 becomes a third name."""
    templates: int | None = None
    """Use only the first so many. With 1, all prompts have one length and their positions line up."""
    names: int | None = None
    """Use only so many, at least 5. Scrubbing needs prompts that share their names."""

    name: ClassVar[str] = "ioi"

    def drawer(self, model: Model) -> Draw:
        data = read_data("ioi")
        if self.templates is not None and not 1 <= self.templates <= len(data["templates"]):
            raise InterpError(f"ioi.templates is between 1 and {len(data['templates'])}, not {self.templates}.")
        names = single_tokens(model, [name for group in read_data("names").values() for name in group])
        if self.names is not None:
            if self.names < 5:
                raise InterpError(
                    f"ioi.names is at least 5, for two names and three to corrupt with; not {self.names}."
                )
            self.need(model, names, self.names, "names of one token")
            names = [names[i * len(names) // self.names] for i in range(self.names)]  # evenly, so of both sexes
        places, objects = (single_tokens(model, data[kind]) for kind in ("places", "objects"))
        self.need(model, names, 5, "names of one token")
        self.need(model, min(places, objects, key=len), 1, "place and object of one token")

        def draw(random: Random, abba: bool) -> Prompt:
            # Five names whatever the corruption, so that one seed gives the same clean prompts under each.
            io, subject, *others = random.sample(names, 5)
            template = random.choice(data["templates"][: self.templates])
            scene = {"place": random.choice(places), "object": random.choice(objects)}
            corruptions = {"abc": others, "flip": [io, subject, io], "subject": [io, subject, others[0]]}
            return ioi_prompt(template, scene, abba, io, subject, corruptions[self.corruption])

        return draw


def ioi_prompt(template: str, scene: dict[str, str], abba: bool, io: str, subject: str, corrupt: list[str]) -> Prompt:
    text, spans = _sentence(template, scene, abba, [io, subject, subject])
    corrupt_text, corrupt_spans = _sentence(template, scene, abba, corrupt)
    return Prompt(text, f" {io}", f" {subject}", corrupt_text, spans, corrupt_spans=corrupt_spans)


def _sentence(template: str, scene: dict[str, str], abba: bool, names: list[str]) -> tuple[str, Spans]:
    """`names` are those at IO, S1 and S2. ABBA mentions the indirect object first."""
    io, s1 = "AB" if abba else "BA"
    text, slots = fill(template, scene | dict(zip((io, s1, "S2"), names, strict=True)))
    following = next(re.compile(r"\w+|\S").finditer(text, slots[s1][1])).span()
    return text, {"IO": slots[io], "S1": slots[s1], "S1+1": following, "S2": slots["S2"], "END": slots["END"]}
