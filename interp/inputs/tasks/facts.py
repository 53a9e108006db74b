"""Well-known facts. A language model wrote them, and they were not checked against a database."""

from dataclasses import dataclass
from random import Random
from typing import ClassVar, Literal

from interp.engine import Model, Prompt
from interp.inputs.fact_files import Fact
from interp.inputs.tasks.task import Draw, Task
from interp.inputs.tasks.templates import fill, read_data, token_count


@dataclass(frozen=True)
class Facts(Task):
    """Factual recall (model-written facts): a subject's answer against that of another subject.

    The corrupt text has that other subject. Whether the model knows a fact is not checked.
    """

    relation: Literal["capital", "continent", "country", "language", "sport"] | None = None
    """By default all of them."""

    name: ClassVar[str] = "facts"
    long_spans: ClassVar[tuple[str, ...]] = ("subject",)

    def drawer(self, model: Model) -> Draw:
        facts = [
            (name, relation["templates"], relation["answers"], subject, rivals)
            for name, relation in read_data("facts").items()
            if self.relation in (None, name)
            for subject, rivals in _rivals(model, relation["answers"]).items()
            if rivals
        ]
        self.need(model, facts, 2, "facts with answers of one token and subjects of equal length")

        def draw(random: Random, _: bool) -> Prompt:
            name, templates, answers, subject, rivals = random.choice(facts)
            template, rival = random.choice(templates), random.choice(rivals)
            text, spans = fill(template, {"subject": subject})
            corrupt, corrupt_spans = fill(template, {"subject": rival})
            answer, contrast = f" {answers[subject]}", f" {answers[rival]}"
            return Fact(text, answer, contrast, corrupt, spans, corrupt_spans=corrupt_spans, relation=name)

        return draw


def _rivals(model: Model, answers: dict[str, str]) -> dict[str, list[str]]:
    """For each subject whose answer is one token, the equally long subjects with another such answer."""
    length = {
        subject: token_count(model, subject) for subject, answer in answers.items() if token_count(model, answer) == 1
    }
    return {
        subject: [other for other in length if length[other] == length[subject] and answers[other] != answers[subject]]
        for subject in length
    }
