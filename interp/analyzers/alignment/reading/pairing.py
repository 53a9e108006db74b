"""Which row of one source is which row of another. What cannot be matched is refused, never guessed."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from interp.analyzers.alignment.reading.features import ItemFeatures
from interp.errors import InterpError


@dataclass(frozen=True)
class Match:
    """For each row of one source, its row in another."""

    rows: list[int | None]
    """For each item of the first source, its row in the second."""
    by: str
    cautions: list[str]


@dataclass(frozen=True)
class Paired:
    """Several sources' features, in the same order of items."""

    sides: list[ItemFeatures]
    """All in the order of the first."""
    by: str
    cautions: list[str]


def paired(sides: Sequence[ItemFeatures]) -> Paired:
    """Every source must hold the same items, in any order."""
    first, *others = sides
    matches = [match(first, other) for other in others]
    for other, found in zip(others, matches, strict=True):
        if None in found.rows or len(other.items) != len(first.items):
            raise mismatch(first, other, found)
    ordered = [
        other.take([r for r in found.rows if r is not None]) for other, found in zip(others, matches, strict=True)
    ]
    by = " and ".join(dict.fromkeys(found.by for found in matches))
    return Paired([first, *ordered], by, [caution for found in matches for caution in found.cautions])


def match(first: ItemFeatures, second: ItemFeatures) -> Match:
    """By id if both have ids, else by input if both read one modality, and else by the order of the rows."""
    ours, theirs = first.items, second.items
    hashes = (
        (ours.hashes, theirs.hashes) if ours.hashes and theirs.hashes and ours.modality == theirs.modality else None
    )
    if "id" in ours.columns and "id" in theirs.columns:
        rows = _places(ours.columns["id"], theirs.columns["id"])
        return Match(rows, "id", _other_inputs(first, second, rows, *hashes) if hashes else [])
    if hashes:
        return Match(_places(*map(_numbered, hashes)), "input", [])
    if ours.modality is not None and ours.modality == theirs.modality and ours.copies != theirs.copies:
        raise InterpError(
            f"The {ours.modality} files of {(second if ours.hashes else first).name} are no longer where its store "
            "says, so its rows cannot be matched by content. Put them back, or give both sources a column 'id'."
        )
    if len(ours) != len(theirs):
        raise InterpError(
            f"{first.name} has {len(ours):,} items and {second.name} has {len(theirs):,}, and they share no column "
            "'id' to match them by. Give both the same items or, to pair their classes, set level='concept'."
        )
    if "label" in ours.columns and "label" in theirs.columns:
        seen: dict[str, str] = {}
        for row, (own, other) in enumerate(zip(ours.columns["label"], theirs.columns["label"], strict=True)):
            if seen.setdefault(own, other) != other:
                raise InterpError(
                    f"Without ids the rows are paired in order, but the labels disagree: row {row} is {own!r:.40} "
                    f"in {first.name} and {other!r:.40} in {second.name}. Give both a column 'id'."
                )
    return Match(list(range(len(ours))), "row order", [])


def mismatch(first: ItemFeatures, second: ItemFeatures, found: Match) -> InterpError:
    ours = [row for row, other in enumerate(found.rows) if other is None]
    theirs = sorted(set(range(len(second.items))) - set(found.rows))
    parts = []
    for side, rows in ((first, ours), (second, theirs)):
        if rows:
            example = repr(side.items.columns["id"][rows[0]])[:60] if found.by == "id" else f"that of row {rows[0]}"
            parts.append(f"{len(rows):,} of {len(side.items):,} are only in {side.name}, such as {example}")
    advice = "" if found.by == "id" else " If the inputs are meant to differ, give both a column 'id'."
    return InterpError(f"The {found.by}s do not match: {'; '.join(parts)}. Give both the same items.{advice}")


def _other_inputs(
    first: ItemFeatures, second: ItemFeatures, rows: Sequence[int | None], ours: list[str], theirs: list[str]
) -> list[str]:
    """Translations share an id and no input. An input that turns up under another id is a slip."""
    differing = [row for row, other in enumerate(rows) if other is not None and ours[row] != theirs[other]]
    ids, place = first.items.columns["id"], {own: row for row, own in enumerate(theirs)}
    moved = [row for row in differing if ours[row] in place]
    if 2 * len(moved) > len(differing):
        raise InterpError(
            f"The ids do not match the inputs: {len(moved):,} have another id in {second.name} than in {first.name}, "
            f"such as {ids[moved[0]]!r:.60} and {second.items.columns['id'][place[ours[moved[0]]]]!r:.60}. Were the "
            "rows numbered after they were shuffled? Correct the ids, or drop them to match by input."
        )
    if not differing:
        return []
    return [
        f"{len(differing):,} of {len(rows):,} ids, such as {ids[differing[0]]!r:.60}, have another input in "
        f"{second.name} than in {first.name}. They were paired all the same."
    ]


def _places(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[int | None]:
    place = {key: row for row, key in enumerate(theirs)}
    return [place.get(key) for key in ours]


def _numbered(hashes: Sequence[str]) -> list[tuple[str, int]]:
    """The second copy of an input goes with the second copy."""
    seen, keys = Counter[str](), []
    for own in hashes:
        keys.append((own, seen[own]))
        seen[own] += 1
    return keys
