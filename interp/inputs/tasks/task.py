"""The base of the built-in tasks: draws prompts, checks them against the tokenizer, and keeps the new ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar

from interp.engine import Model, Prompt
from interp.errors import InterpError

Draw = Callable[[Random, bool], Prompt]
"""Makes one candidate. A task with two kinds of prompt makes the kind that the flag names."""

_PATIENCE = 2000
"""Failed draws in a row before giving up: the last of 200 possible prompts is missed once in 20,000 times."""


@dataclass(frozen=True)
class Task(ABC):
    """A frozen dataclass of options. With one seed, a smaller `n` gives the first prompts of a larger one."""

    n: int = 32
    """How many prompts."""
    seed: int = 0

    name: ClassVar[str]
    long_spans: ClassVar[tuple[str, ...]] = ()
    """The spans that may be several tokens. Every other one is a single token."""

    def __post_init__(self) -> None:
        if self.n < 1:
            raise InterpError(f"The task {self.name} needs n of at least 1, not {self.n}.")

    @abstractmethod
    def drawer(self, model: Model) -> Draw:
        """Choose the words that this model's tokenizer allows, and return what draws from them."""

    def prompts(self, model: Model) -> list[Prompt]:
        draw, random = self.drawer(model), Random(f"{self.name} {self.seed}")
        kept: dict[str, Prompt] = {}
        kinds: list[bool] = []
        while len(kept) < self.n:
            # One of each kind in every two prompts, in random order, so that `prompts[::2]` still holds both.
            kinds = kinds or random.sample([False, True], 2)
            prompt = self._next(model, draw, random, kinds.pop(), kept)
            kept[str(prompt.text)] = prompt
        return list(kept.values())

    def need(self, model: Model, words: Sequence[object], count: int, what: str) -> None:
        if len(words) < count:
            raise InterpError(
                f"The task {self.name} needs at least {count} {what}, but the tokenizer of {model.name} leaves "
                f"{len(words)}. Use another task or model, or write the prompts yourself."
            )

    def _next(self, model: Model, draw: Draw, random: Random, kind: bool, kept: dict[str, Prompt]) -> Prompt:
        problem = ""
        for _ in range(_PATIENCE):
            if (prompt := draw(random, kind)).text in kept:
                continue
            try:
                self._check(model, prompt)
            except InterpError as error:
                problem = str(error)
            else:
                return prompt
        if kept:
            raise InterpError(
                f"The task {self.name} ran out of different prompts for {model.name} after {len(kept)}, short of "
                f"n={self.n}. Ask for at most that many."
            )
        raise InterpError(f"No prompt of the task {self.name} fits {model.name}. For example: {problem}")

    def _check(self, model: Model, prompt: Prompt) -> None:
        assert prompt.corrupt is not None
        clean, corrupt = model.tokenize([prompt, Prompt(prompt.corrupt, spans=prompt.corrupt_spans)])
        if len(clean) != len(corrupt) or clean.spans != corrupt.spans:
            raise InterpError(f"the tokens of {clean} and {corrupt} do not line up.")
        for name, positions in clean.spans.items():
            if len(positions) > 1 and name not in self.long_spans:
                raise InterpError(f"the span {name} of {clean} is {len(positions)} tokens.")
        if clean.spans["END"] != [len(clean) - 1]:
            raise InterpError(f"the tokenizer adds a token after the end of {clean}.")
        model.answers(clean)
