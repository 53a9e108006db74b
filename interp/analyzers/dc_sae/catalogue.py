"""Which rendition of which work each row is, and which renditions are held out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from interp.errors import InterpError
from interp.inputs import Columns, Row, read_label, read_name, read_split

LABELS: Columns = dict.fromkeys(("work", "rendition", "key", "performer", "split", "perturbed"), ())
_FEWEST_WORKS, _HELD_OUT = 3, 0.3


class RenditionWindow(NamedTuple):
    """A window of one rendition: its row in the store, and whether it is the perturbed view."""

    row: int
    key: int | None
    """Its passage, numbered within its work."""
    perturbed: int | None
    """The row of its perturbed copy."""


@dataclass(frozen=True)
class Rendition:
    """One rendition of a work, with its windows. Training is told nothing else."""

    work: str
    name: str
    windows: list[RenditionWindow]


@dataclass(frozen=True)
class Catalogue:
    """The renditions of a data set, and which of them are held out."""

    renditions: list[Rendition]
    held_out: list[bool]
    performers: list[str | None]

    @classmethod
    def read(cls, rows: Iterable[tuple[int, Row]], held_out: float | None, seed: int) -> "Catalogue":
        """From numbered rows. Refuses data that the losses or the evaluation could make nothing of."""
        found = _CatalogueBuilder(reads_split=held_out is None)
        for number, row in rows:
            found.add(number, row)
        renditions = found.renditions()
        _check_works(renditions, "")
        splits, performers = ([found.stated[name][one.work, one.name] for one in renditions] for name in found.stated)
        if any(splits) and not all(splits):
            raise InterpError(f"'split' is empty for {_named(renditions[splits.index(None)])}. Fill it in every row.")
        held = (
            [split == "test" for split in splits] if any(splits) else _hold_out(renditions, held_out or _HELD_OUT, seed)
        )
        catalogue = cls(renditions, held, performers)
        if not any(held):
            raise InterpError(
                "Nothing can be held out to evaluate on. "
                + ("Set 'split' to test in some renditions." if any(splits) else "Add a fourth work.")
            )
        _check_works(catalogue.training, " outside the test split")
        return catalogue

    @property
    def training(self) -> list[Rendition]:
        return [one for one, held in zip(self.renditions, self.held_out, strict=True) if not held]

    def sample(self, most: int, seed: int) -> "Catalogue":
        """At most so many renditions, of as many works as leaves ten to each, with held-out ones in proportion."""
        if len(self.renditions) <= most:
            return self
        random, works = np.random.default_rng(seed), list(by_work(self.renditions).values())
        each, kept = max(most // len(works), 10), list[int]()
        order = sorted(random.permutation(len(works)), key=lambda work: not any(self.held_out[i] for i in works[work]))
        for work in order:
            # Evenly spaced among the sorted, so both sides of the split are there.
            own = sorted(random.permutation(works[work]).tolist(), key=lambda index: not self.held_out[index])
            kept += [own[int(place)] for place in np.linspace(0, len(own) - 1, min(each, len(own)))]
        kept = sorted(kept[:most])
        return Catalogue(
            [self.renditions[i] for i in kept], [self.held_out[i] for i in kept], [self.performers[i] for i in kept]
        )


def by_work(renditions: Sequence[Rendition]) -> dict[str, list[int]]:
    works = defaultdict(list)
    for index, rendition in enumerate(renditions):
        works[rendition.work].append(index)
    return works


def rendition_of(row: Row) -> tuple[str, str]:
    work, rendition = (read_name(row.values.get(column)) for column in ("work", "rendition"))
    if work is None or rendition is None:
        column = "work" if work is None else "rendition"
        raise InterpError(
            f"{row.where}: {column!r} is missing or empty. Each row needs a 'work' (what it is) and a 'rendition' "
            f"(which version of that). If the column has another name, give that: --column {column}=NAME."
        )
    return work, rendition


def is_perturbed(row: Row) -> bool:
    if (value := row.values.get("perturbed")) is None:
        return False
    if (flag := read_label(value, row.where)) not in (0, 1):
        raise InterpError(f"{row.where}: 'perturbed' is true or false, not {value!r:.60}.")
    return bool(flag)


class _CatalogueBuilder:
    def __init__(self, reads_split: bool) -> None:
        self._reads_split = reads_split
        self.stated: dict[str, dict[tuple[str, str], str | None]] = {"split": {}, "performer": {}}
        self._rows: dict[tuple[str, str], dict[int | None, tuple[list[int], list[int]]]] = defaultdict(dict)
        self._keys: dict[str, dict[str, int]] = defaultdict(dict)
        self._keyed: bool | None = None

    def add(self, number: int, row: Row) -> None:
        rendition, key = rendition_of(row), read_name(row.values.get("key"))
        if self._keyed not in (None, key is not None):
            raise InterpError(f"{row.where}: 'key' is filled in some rows and empty in others. Fill it in all or none.")
        self._keyed, keys = key is not None, self._keys[rendition[0]]
        passage = None if key is None else keys.setdefault(key, len(keys))
        self._rows[rendition].setdefault(passage, ([], []))[is_perturbed(row)].append(number)
        for column, stated in self.stated.items():
            value = read_name(row.values.get(column))
            if column == "split" and value is not None:
                value = read_split(value, row.where) if self._reads_split else None
            if None not in (value, stated.get(rendition)) and stated[rendition] != value:
                raise InterpError(
                    f"{row.where}: {column!r} is {value!r:.60}, but an earlier row of the same work and rendition has "
                    f"{stated[rendition]!r:.60}. Give each rendition of a work a name of its own."
                )
            stated[rendition] = value or stated.get(rendition)

    def renditions(self) -> list[Rendition]:
        """A passage's windows and perturbed windows pair up in their order."""
        renditions = []
        for (work, name), passages in self._rows.items():
            renditions.append(rendition := Rendition(work, name, []))
            for key, (plain, copies) in passages.items():
                if not plain:
                    raise InterpError(f"A perturbed row of {_named(rendition)} has no unperturbed one with its 'key'.")
                rendition.windows.extend(
                    RenditionWindow(row, key, copies[place * len(copies) // len(plain)] if copies else None)
                    for place, row in enumerate(plain)
                )
        return renditions


def _check_works(renditions: list[Rendition], among: str) -> None:
    works = by_work(renditions)
    if alone := [work for work, own in works.items() if len(own) == 1]:
        raise InterpError(
            f"{len(alone):,} of the {len(works):,} works {'has' if len(alone) == 1 else 'have'} only one rendition"
            f"{among}: {', '.join(f'{work!r:.40}' for work in alone[:5])}{', ...' * (len(alone) > 5)}. A DC-SAE learns "
            "by comparing renditions of one work, so add a second or remove those rows."
        )
    if len(works) < _FEWEST_WORKS:
        raise InterpError(
            f"There {'is 1 work' if len(works) == 1 else f'are {len(works)} works'}{among}, and a DC-SAE needs at "
            f"least {_FEWEST_WORKS} to learn what tells works apart. Add works, or divide long ones into several."
        )
    for work, own in works.items():
        keys = [key for index in own for key in {window.key for window in renditions[index].windows}]
        if len(set(keys)) == len(keys):
            raise InterpError(
                f"No two renditions{among} of the work {work!r:.40} share a 'key', so it has no pivots. A key names a "
                "passage, and is the same in every rendition; without that column, pivots are found by similarity."
            )


def _hold_out(renditions: list[Rendition], share: float, seed: int) -> list[bool]:
    """Training and the work AUC each need two renditions of a work, so one with under four goes to one side whole."""
    random, held = np.random.default_rng(seed), [False] * len(renditions)
    works = list(by_work(renditions).values())
    small = [own for own in works if len(own) < 4]
    count = min(round(share * len(small)), len(works) - _FEWEST_WORKS)
    chosen = [small[index] for index in random.permutation(len(small))[:count]]
    for own in (own for own in works if len(own) >= 4):
        chosen.append(random.permutation(own)[: min(max(round(share * len(own)), 2), len(own) - 2)].tolist())
    for index in (index for own in chosen for index in own):
        held[index] = True
    return held


def _named(rendition: Rendition) -> str:
    return f"the rendition {rendition.name!r:.40} of {rendition.work!r:.40}"
