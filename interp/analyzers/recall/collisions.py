"""Synthetic tables of facts whose subjects, relations or answers collide, after Lee and Kim."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal, get_args

import torch
from jaxtyping import Int
from torch import Generator, Tensor

from interp.errors import InterpError

Pattern = Literal["subject", "relation", "answer", "independent"]
PATTERNS: tuple[Pattern, ...] = get_args(Pattern)
_DEFAULT_K = {"subject": 2, "relation": 2, "answer": 4, "independent": 1}


@dataclass(frozen=True)
class FactTable:
    """`FactTable("subject")` gives one answer to each (subject, relation). A fact is `subject * relations + relation`.

    Under `subject`, subjects with equal index modulo `k` share a row; under `relation`, relations share a
    column; under `answer`, answers come from a pool of `k`.
    """

    pattern: Pattern
    _: KW_ONLY
    k: int | None = None
    """By default 2, or 4 for `answer`."""
    strength: float = 0.9
    """The chance that a cell follows the pattern. The other cells are uniform."""
    subjects: int = 128
    relations: int = 128
    answers: int = 256
    fillers: int = 64
    length: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        if self.pattern not in PATTERNS:
            raise InterpError(f"The pattern is one of {', '.join(PATTERNS)}, not {self.pattern!r}.")
        if min(self.subjects, self.relations, self.answers, self.length) < 2 or self.fillers < 1:
            raise InterpError("A table needs a filler, and at least 2 subjects, relations, answers and positions.")
        most = {"subject": self.subjects, "relation": self.relations}.get(self.pattern, self.answers)
        if not (1 <= self._k <= most and 0 <= self.strength <= 1):
            raise InterpError(f"`k` is between 1 and {most} and `strength` between 0 and 1, unlike in {self}.")

    def __len__(self) -> int:
        return self.subjects * self.relations

    @property
    def vocab_size(self) -> int:
        """Subjects, then relations, then fillers."""
        return self.subjects + self.relations + self.fillers

    @cached_property
    def table(self) -> Int[Tensor, "subject relation"]:
        random, shape = Generator().manual_seed(self.seed), (self.subjects, self.relations)
        shared, uniform = (torch.randint(self.answers, shape, generator=random) for _ in range(2))
        if self.pattern == "subject":
            shared = shared[torch.arange(self.subjects) % self._k]
        elif self.pattern == "relation":
            shared = shared[:, torch.arange(self.relations) % self._k]
        elif self.pattern == "answer":
            pool = torch.randperm(self.answers, generator=random)[: self._k]
            shared = pool[torch.randint(self._k, shape, generator=random)]
        return torch.where(torch.rand(shape, generator=random) < self.strength, shared, uniform)

    def answer(self, facts: Int[Tensor, "fact"]) -> Int[Tensor, "fact"]:
        return self.table.flatten()[facts]

    def subject_class(self, facts: Int[Tensor, "fact"]) -> Int[Tensor, "fact"]:
        """Where subjects do not collide, each is a class of its own."""
        return facts // self.relations % (self._k if self.pattern == "subject" else self.subjects)

    def inputs(self, facts: Int[Tensor, "fact"], random: Generator) -> Int[Tensor, "fact position"]:
        """Fillers, with the subject at a random place and the relation last."""
        shape = (len(facts), self.length)
        tokens = self.subjects + self.relations + torch.randint(self.fillers, shape, generator=random)
        places = torch.randint(self.length - 1, (len(facts),), generator=random)
        tokens[torch.arange(len(facts)), places] = facts // self.relations
        tokens[:, -1] = self.subjects + facts % self.relations
        return tokens

    def pairs(self, count: int, random: Generator) -> "FactPairs":
        """Inputs that differ only in the subject, and have different answers."""
        differ = self.table[:, None] != self.table[None]  # [subject, other subject, relation]
        if not differ.any():
            raise InterpError("All subjects of this table have the same answers, so there is nothing to patch.")
        options = differ.nonzero()
        subject, other, relation = options[torch.randint(len(options), (count,), generator=random)].T
        clean = self.inputs(subject * self.relations + relation, random)
        third = torch.multinomial(differ[subject, :, relation].float(), 1, generator=random)
        corrupt, control = (torch.where(clean < self.subjects, each, clean) for each in (other[:, None], third))
        return FactPairs(clean, corrupt, control, self.table[subject, relation])

    @property
    def _k(self) -> int:
        return _DEFAULT_K[self.pattern] if self.k is None else self.k


@dataclass(frozen=True)
class FactPairs:
    """Clean, corrupt and control prompts of a fact table."""

    clean: Int[Tensor, "pair position"]
    corrupt: Int[Tensor, "pair position"]
    control: Int[Tensor, "pair position"]
    """A second corrupt input, drawn independently: it lacks the clean answer too."""
    answers: Int[Tensor, "pair"]
    """The clean input's."""

    def to(self, device: torch.device) -> "FactPairs":
        return FactPairs(self.clean.to(device), self.corrupt.to(device), self.control.to(device), self.answers)
